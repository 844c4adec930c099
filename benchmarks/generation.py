"""Tokens per second of the built-in generator and of `transformers`' `generate`: 4 GSM8K prompts x 8 x 64 tokens."""

import argparse
import time
from pathlib import Path

import torch
from harness import MODEL, generate_all, machine
from step_time import GROUP_SIZE, PROMPTS, WORKLOADS, prompts

from tandem.config.generator import GeneratorConfig
from tandem.config.schema import ModelConfig
from tandem.engine.completion import Stops
from tandem.engine.engine import engine_for
from tandem.model import loading
from tandem.model.policy import Policy
from tandem.model.selfcheck import choose_mode
from tandem.types import Request, Sampling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl, or the folder that holds it")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3, help="batches for each, in turn, after one that warms up")
    arguments = parser.parse_args()
    print(machine(), end="\n\n")

    config = ModelConfig(name=arguments.model, dtype="float32", kernels="exact")
    model, tokenizer = loading.prepare(loading.load_model(config)), loading.load_tokenizer(config)
    stops = Stops(loading.stop_token_ids(model, tokenizer), tokenizer)
    generator = engine_for(Policy(model, choose_mode(model, config)), stops, GeneratorConfig())
    chats = [row["prompt"] for row in prompts(arguments.data, 0, PROMPTS)]
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]

    def builtin(new_tokens: int, seed: int) -> int:
        requests = [
            Request(row, GROUP_SIZE, seed * PROMPTS + slot, Sampling(new_tokens)) for slot, row in enumerate(ids)
        ]
        return sum(len(sample.ids) for group in generate_all(generator, requests) for sample in group)

    def plain(new_tokens: int, seed: int) -> int:
        torch.manual_seed(seed)
        batch = tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": GROUP_SIZE}
        made = model.generate(**batch, **sampling, max_new_tokens=new_tokens)[:, batch["input_ids"].shape[1] :]
        ends = torch.isin(made, torch.tensor(sorted(stops.token_ids))).long()
        return int((ends.cumsum(1) == ends).sum())  # up to the first end, without the padding after it

    engines = {"Tandem": builtin, "`transformers`": plain}
    tokens, seconds = dict.fromkeys(engines, 0), dict.fromkeys(engines, 0.0)
    for engine in engines.values():
        engine(2, 0)
    for seed in range(arguments.repeats):
        for name, engine in engines.items():
            started = time.perf_counter()
            tokens[name] += engine(WORKLOADS["short"].new_tokens, seed)
            seconds[name] += time.perf_counter() - started
    rates = {name: tokens[name] / seconds[name] for name in engines}
    print("| Generator | Tokens/s | Speed |\n|---|--:|--:|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.0f} | {rate / rates['`transformers`']:.1f}x |")


if __name__ == "__main__":
    main()
