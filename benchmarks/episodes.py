"""One step of eight-turn episodes, whose tools take uneven time, beside TRL's `tools` on the same work.

No small model makes seven calls in a row, so both trainers are given the same replies. Each still runs the model for
every token; only the token that it draws is replaced. The model is SmolLM2 with Qwen2.5's chat template, as TRL needs
one with tools. The tools are async, which is TRL's faster way.
"""

import argparse
import asyncio
import importlib
import itertools
import tempfile
import time
from typing import Any

from harness import MODEL, add_dtypes, in_fresh_process, machine

TURNS = 8
QUESTION = "Order {} has not arrived. Find out where it is, who has it, and whether the customer should get a refund."


async def find_order(number: int) -> str:
    """Looks an order up in the shop's records.

    Args:
        number: The number of the order.
    """
    await asyncio.sleep(2.0 if number % 10 == 0 else number % 10 / 20)  # mostly quick, and now and then slow
    return f"Order {number} left warehouse {number % 7} on day {number % 28 + 1}."


async def find_customer(name: str) -> str:
    """Looks a customer up, with their address and their earlier orders.

    Args:
        name: The customer's full name.
    """
    return name


async def refund(number: int, amount: float) -> str:
    """Pays money back for an order.

    Args:
        number: The number of the order.
        amount: How much to pay back, in euros.
    """
    return "Done."


def reply(tokenizer: Any, episode: int, context: list[int]) -> list[int]:
    turn = tokenizer.decode(context).count("<|im_start|>assistant")
    number = 100 + (37 * episode + 113 * turn) % 900
    call = f'<tool_call>\n{{"name": "find_order", "arguments": {{"number": {number}}}}}\n</tool_call>'
    text = call if turn < TURNS else f"Order {number} is on its way, so no refund is due."
    return [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]


def script_tandem(trainer: Any) -> None:
    from tandem.engine.completion import Completion

    append = Completion.append
    episodes: dict[tuple[int, ...], int] = {}  # by their tokens up to the end of the first reply

    def scripted(self: Any, token: int, *rest: Any) -> None:
        if not self.ids:
            known = (number for start, number in episodes.items() if tuple(self.tokens[: len(start)]) == start)
            episode = next(known, len(episodes))
            self.script = reply(trainer.processing_class, episode, self.tokens)
            if episode == len(episodes):
                episodes[*self.tokens, *self.script] = episode
        append(self, self.script[len(self.ids)], *rest)

    Completion.append = scripted


def script_trl(trainer: Any) -> None:
    import torch

    generate = trainer.model.generate

    def scripted(input_ids: Any, **options: Any) -> Any:
        scripts = [reply(trainer.processing_class, row, ids) for row, ids in enumerate(input_ids.tolist())]

        def force(ids: Any, scores: Any) -> Any:
            done = ids.shape[1] - input_ids.shape[1]
            tokens = torch.tensor([[script[min(done, len(script) - 1)]] for script in scripts])
            return torch.full_like(scores, -torch.inf).scatter(1, tokens, 0.0)

        return generate(input_ids=input_ids, logits_processor=[force], **options)

    trainer.model.generate = scripted


def measure(library: str, dtype: str, arguments: argparse.Namespace) -> tuple[float, list[list[int]]]:
    """The step's seconds, and its episodes' tokens."""
    import datasets
    import transformers
    from trl.chat_template_utils import qwen2_5_chat_template

    module, times, episodes = importlib.import_module(library), [], []

    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        episodes.extend(completion_ids)
        return [float(index) for index in range(len(completion_ids))]

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.chat_template = qwen2_5_chat_template
    rows = [{"prompt": [{"role": "user", "content": QUESTION.format(100 + n)}]} for n in range(arguments.prompts)]
    with tempfile.TemporaryDirectory() as folder:
        config = module.GRPOConfig(
            folder,
            max_steps=1,
            num_generations=8,
            per_device_train_batch_size=arguments.trl_micro_batch,
            gradient_accumulation_steps=8 * arguments.prompts // arguments.trl_micro_batch,
            max_completion_length=1024,
            shuffle_dataset=False,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            bf16=dtype == "bfloat16",
            activation_checkpointing=False,
            save_strategy="no",
            report_to="none",
        )
        data, tools = datasets.Dataset.from_list(rows), [find_order, find_customer, refund]
        trainer = module.GRPOTrainer(
            arguments.model, reward, config, data, processing_class=tokenizer, tools=tools, callbacks=[Timing()]
        )
        (script_trl if library == "trl" else script_tandem)(trainer)
        trainer.train()
    return times[1] - times[0], episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=int, default=1, help="each has 8 episodes")
    parser.add_argument("--trl-micro-batch", type=int, default=2)
    add_dtypes(parser)
    arguments = parser.parse_args()
    print(machine(), end="\n\n")
    seconds: dict[str, list[float]] = {"tandem": [], "trl": []}
    expected = None
    for library, dtype in itertools.product(seconds, arguments.dtypes):
        taken, episodes = in_fresh_process(measure, library, dtype, arguments)
        expected = expected or sorted(episodes)
        assert sorted(episodes) == expected, "the trainers did different work"
        seconds[library].append(taken)
        print(f"{library} with bf16={dtype == 'bfloat16'}: {taken:.1f} s", flush=True)
    ours, theirs = map(min, seconds.values())
    print(f"{len(episodes)} episodes of {TURNS} turns, with {sum(map(len, episodes))} tokens after their prompts")
    print(f"At their fastest, Tandem {ours:.1f} s and TRL {theirs:.1f} s: {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
