"""Tokens per second of the built-in engine, `transformers` and llama.cpp, for 1, 8 and 32 samples of a GSM8K prompt.

llama.cpp is timed by its own `llama-batched-bench`, on the same numbers of tokens. That feeds random tokens and samples
none, which is in its favour. Its `convert_hf_to_gguf.py --outtype f16` makes the model's file, or `bf16` for a
processor with such instructions. Build it on the machine: a packaged one may lack AVX, and be many times slower.
The ratios are for Tandem's fastest compute type.
"""

import argparse
import functools
import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from harness import MODEL, add_dtypes, generate_all, load_engine, machine
from step_time import WORKLOADS, prompts

from tandem.types import Request, Sampling, Tokens

BATCH_SIZES = (1, 8, 32)
NEW_TOKENS = WORKLOADS["short"].new_tokens

Rate = Callable[[list[int], int], float]  # tokens per second, for a prompt and a number of samples


def timed(generate: Callable[[list[int], int], int]) -> Rate:
    def rate(prompt: list[int], samples: int) -> float:
        started = time.perf_counter()
        tokens = generate(prompt, samples)
        return tokens / (time.perf_counter() - started)

    return rate


def llama_cpp(model: Path, threads: int) -> Rate:
    def rate(prompt: list[int], samples: int) -> float:
        sizes = {"-npp": len(prompt), "-ntg": NEW_TOKENS, "-npl": samples, "-c": len(prompt) + samples * NEW_TOKENS}
        options = sizes | {"--model": model, "--threads": threads, "--output-format": "jsonl"}
        flags = ["-pps", "--kv-unified"]  # the samples share their prompt
        command = ["llama-batched-bench", *flags, *(str(word) for option in options.items() for word in option)]
        variables = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}  # Tandem set it
        output = subprocess.run(command, env=variables, check=True, capture_output=True, text=True).stdout
        return samples * NEW_TOKENS / json.loads(output.strip().splitlines()[-1])["t"]

    return rate


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl, or the folder that holds it")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="the same model; needs llama-batched-bench")
    add_dtypes(parser)
    parser.add_argument("--repeats", type=int, default=3, help="prompts, of which the median counts")
    arguments = parser.parse_args()
    print(machine(), end="\n\n")

    engines = {dtype: load_engine(arguments.model, dtype) for dtype in arguments.dtypes}
    engine = engines[arguments.dtypes[0]]
    chats = [row["prompt"] for row in prompts(arguments.data, 0, arguments.repeats)]
    ids = engine.stops.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]

    def builtin(engine: Any, prompt: list[int], samples: int) -> int:
        (group,) = generate_all(engine, [Request(Tokens(prompt), samples, len(prompt), Sampling(NEW_TOKENS))])
        return sum(len(sample.ids) for sample in group)

    def plain(prompt: list[int], samples: int) -> int:
        torch.manual_seed(len(prompt))
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": samples}
        batch = {"input_ids": torch.tensor([prompt]), "attention_mask": torch.ones(1, len(prompt), dtype=torch.int64)}
        made = engine.policy.model.generate(**batch, **sampling, max_new_tokens=NEW_TOKENS)[:, len(prompt) :]
        ends = torch.isin(made, torch.tensor(sorted(engine.stops.token_ids))).long()
        return int((ends.cumsum(1) == ends).sum())  # up to the first end, without the padding after it

    generators = {f"Tandem, {dtype}": timed(functools.partial(builtin, each)) for dtype, each in engines.items()}
    generators["`transformers`, float32"] = timed(plain)
    for rate in generators.values():
        rate(ids[0], 1)  # to warm up
    generators |= {f"llama.cpp, {file.name}": llama_cpp(file, torch.get_num_threads()) for file in arguments.gguf}

    print(f"| Samples | {' | '.join(generators)} |\n|--:|{'--:|' * len(generators)}")
    for samples in BATCH_SIZES:
        in_turn = [[rate(prompt, samples) for rate in generators.values()] for prompt in ids]
        rates = [median(column) for column in zip(*in_turn, strict=True)]
        ours, others = rates[: len(engines)], rates[len(engines) :]
        cells = [*(f"{rate:.0f}" for rate in ours), *(f"{rate:.0f} ({max(ours) / rate:.2f}x)" for rate in others)]
        print(f"| {samples} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
