"""The same scripted episodes through the real TRL and through `tandem.GRPOTrainer`."""

import datasets
import pytest
import torch
import transformers
import trl

import tandem
from tandem.trainer.learner import Learner
from tests.agents.scripts import call, multiply
from tests.support import gradient_of, relative_error

ROWS = [{"prompt": [{"role": "user", "content": f"What is {n} times 4?"}], "start": n} for n in (3, 5)]
SCRIPTS = [  # for each of the four samples, its turns
    [call("multiply", '{"a": 3, "b": 4}'), "It is 12."],
    ["No idea."],
    [
        call("add", '{"step": 2}') + "\n" + call("divide", "{}"),
        call("multiply", '{"a": 5}'),
        call("add", '{"step": 1}'),
    ],
    ["Well. " + call("add", '{"step": 7}'), "Twenty, and many more words than there is room for. " * 9],
]


class Counter:
    def reset(self, start, **_):
        self.total = start
        return f" Start at {start}."

    def add(self, step: int) -> int:
        """Adds to the total.

        Args:
            step: How much.
        """
        self.total += step
        return self.total

    def get_reward(self):
        return self.total / 10


def trainer_of(module, stage, seen, **arguments):
    def reward(prompts, completions, completion_ids, **others):
        seen.update(prompts=prompts, completions=completions, ids=completion_ids, extra=others.get("extra"))
        return [len(ids) / 100 for ids in completion_ids]

    options = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 330, "max_steps": 1}
    options |= {"max_tool_calling_iterations": 2, "shuffle_dataset": False, "max_grad_norm": 0.0, "report_to": "none"}
    options |= {
        "bf16": False,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "logging_steps": 1,
    }
    args = module.GRPOConfig(str(stage.folder / module.__name__), loss_type=arguments.pop("loss"), **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(stage.model)
    return module.GRPOTrainer(model, reward, args, datasets.Dataset.from_list(ROWS), **arguments)


def gradients(stage, ours, theirs):
    found, apply = [], Learner.optimizer_step

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found.append(gradient_of(model))

    stage.monkeypatch.setattr(
        Learner, "optimizer_step", lambda self: found.append(gradient_of(ours.model)) or apply(self)
    )
    theirs.add_callback(Watch())
    ours.train()
    theirs.train()
    return found


@pytest.mark.parametrize(("template", "loss"), [("qwen2_5", "dapo"), ("qwen3", "grpo")])
def test_ids_masks_messages_and_gradients_agree(stage_for, template, loss):
    stage, mine, reference = stage_for(template), {}, {}
    doors = {"tools": [multiply], "environment_factory": Counter, "loss": loss}
    ours, theirs = trainer_of(tandem, stage, mine, **doors), trainer_of(trl, stage, reference, **doors)

    def replies():
        started = {3: 0, 5: 2}

        def reply(context, turn):
            if turn > 1:
                return next(script for script in SCRIPTS if script[0] in context)[turn - 1]
            start = 3 if "Start at 3" in context else 5
            started[start] += 1
            return SCRIPTS[started[start] - 1][0]

        return reply

    def generate(prompt_ids, *_, script=replies(), **__):  # noqa: B008
        contexts = map(stage.tokenizer.decode, prompt_ids)
        turns = [script(context, context.count("<|im_start|>assistant")) for context in contexts]
        return [[*stage.encode(turn), stage.tokenizer.eos_token_id] for turn in turns], None, None

    stage.say(replies())
    native = ours._config
    ours._config = lambda *rows: tandem.load_config(native(*rows), {"rollout.max_concurrent_episodes": 1})
    theirs._generate_single_turn = generate
    found, expected = gradients(stage, ours, theirs)
    assert mine == reference and [len(messages) for messages in mine["completions"]] == [3, 1, 6, 3]
    assert relative_error(found, expected) < 1e-5
    for name in ("tools/call_frequency", "tools/failure_frequency", "completions/mean_length", "rewards/Counter/mean"):
        assert ours.state.log_history[0][name] == pytest.approx(theirs.state.log_history[0][name]), name


def test_a_rollout_func_with_a_mask_and_an_extra_column_agrees(stage):
    def rollout(prompts, trainer):
        prompt_ids = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        ids = [[*range(70, 75 + 3 * n), stage.tokenizer.eos_token_id] for n in range(len(prompts))]
        masks = [[int(not 2 <= at < 2 + n) for at in range(len(each))] for n, each in enumerate(ids)]
        logprobs = [[0.0] * len(each) for each in ids]
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": ids,
            "logprobs": logprobs,
            "env_mask": masks,
            "extra": [*"abcd"],
        }

    mine, reference = {}, {}
    pairs = ((tandem, mine), (trl, reference))
    ours, theirs = (trainer_of(module, stage, seen, rollout_func=rollout, loss="dapo") for module, seen in pairs)
    found, expected = gradients(stage, ours, theirs)
    assert mine == reference and relative_error(found, expected) < 1e-5 and torch.any(found)
