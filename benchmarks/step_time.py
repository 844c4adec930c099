"""Times a GRPO step of 4 GSM8K prompts x 8 samples on Tandem and on TRL, in turn, and compares with TRL's fastest."""

import argparse
import math
import sys
import tempfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from floor import best_rate
from harness import (
    MODEL,
    Measurement,
    Rows,
    Work,
    add_dtypes,
    in_fresh_process,
    machine,
    read_rows,
    run_tandem,
    run_trl,
)

PROMPTS, GROUP_SIZE, MOST_EXAMPLES = 4, 8, 4
WARM_UP = [{"prompt": [{"role": "user", "content": "Say hello."}]}] * PROMPTS


@dataclass(frozen=True)
class Workload:
    worked_examples: int
    new_tokens: int
    trl_micro_batch: int  # about 1,400 tokens, which was fastest in trials on two cores
    trl_cache: str | None = "static"  # which decodes up to 1.6 times as fast as its default, a cache that grows
    lora_rank: int | None = None
    is_hybrid: bool = False  # a random model in Qwen3.5's layout takes the place of `--model`


WORKLOADS = {
    "short": Workload(0, 64, 8),
    "long": Workload(MOST_EXAMPLES, 64, 2),
    "uneven": Workload(0, 512, 2),
    "lora": Workload(0, 64, 8, lora_rank=16),
    "hybrid": Workload(0, 64, 8, trl_cache=None, is_hybrid=True),
}
# Qwen3.5-0.8B at half its width and a third of its depth: 68M parameters with SmolLM2's vocabulary.
HYBRID = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 8, "tie_word_embeddings": True}
HYBRID |= {"num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_key_heads": 8, "linear_num_value_heads": 8}


def write_hybrid(folder: str, tokenizer_name: str) -> str:
    """Save a random model with three gated delta layers to each attention layer, and another model's tokenizer."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**HYBRID, **tokens)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs between any two completions, so that Tandem can skip none of them."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def prompts(data: Path, examples: int, count: int) -> Rows:
    problems = read_rows(data / "train.jsonl" if data.is_dir() else data)
    shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in problems[:examples])
    questions = (row["question"] for row in problems[MOST_EXAMPLES:][:count])
    texts = (f"{shots}Question: {question}\nAnswer:" if examples else question for question in questions)
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def mean(measurement: Measurement, name: str = "seconds") -> float:
    return fmean(getattr(step, name) for step in measurement.steps[1:])


def seconds_per_token(measurement: Measurement) -> float:
    """Each trainer draws its own samples, so speeds are compared for each generated token."""
    return mean(measurement) / mean(measurement, "tokens_generated")


def table_row(
    workload: str, name: str, measurement: Measurement, fastest_trl: float | None, rate: float = math.inf
) -> str:
    seconds, floor = mean(measurement), mean(measurement, "operations") / rate
    cells = [
        workload,
        name,
        f"{seconds:.1f}",
        f"{mean(measurement, 'generation_seconds') / seconds:.0%}",
        f"{mean(measurement, 'tokens_generated'):,.0f}",
        f"{mean(measurement, 'tokens_processed'):,.0f}",
        f"{measurement.peak_gb:.2f}",
        f"{fastest_trl / seconds_per_token(measurement):.1f}x" if fastest_trl else "",
        f"{seconds / floor:.2f}x of {floor:.1f} s" if floor else "",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl, or the folder that holds it")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--kernels", nargs="+", choices=["exact", "stock"], default=["exact"])
    add_dtypes(parser)
    parser.add_argument("--trl-dtypes", nargs="+", choices=["float32", "bfloat16"], help="by default the same")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one that warms up")
    parser.add_argument("--trl-micro-batches", type=int, nargs="*", help="sizes to try; the fastest sets the ratio")
    arguments = parser.parse_args()

    print(machine(), end="\n\n")
    print("| Work | Trainer | s/step | Generating | Tokens generated | Tokens processed | Peak GB | Speed | Floor |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    rates: dict[str, list[float]] = {dtype: [] for dtype in arguments.dtypes}
    folder = tempfile.TemporaryDirectory()
    for name in arguments.workloads:
        workload, sizes = WORKLOADS[name], arguments.trl_micro_batches
        rows = WARM_UP + prompts(arguments.data, workload.worked_examples, arguments.steps * PROMPTS)
        work = Work(arguments.model, rows, varied, 1 + arguments.steps, PROMPTS, GROUP_SIZE, workload.new_tokens, 1e-6)
        work = replace(work, lora_rank=workload.lora_rank)
        print(f"Running {name}, whose rows come when every trainer has finished.", file=sys.stderr)
        if workload.is_hybrid:
            work = replace(work, model=in_fresh_process(write_hybrid, folder.name, arguments.model))
        results = {}
        for dtype in arguments.dtypes:
            before = in_fresh_process(best_rate, dtype)
            found = {each: in_fresh_process(run_tandem, replace(work, dtype=dtype), each) for each in arguments.kernels}
            rates[dtype].append(max(before, in_fresh_process(best_rate, dtype)))
            results |= {f"Tandem, {each}, {dtype}": (result, rates[dtype][-1]) for each, result in found.items()}
        sizes = [workload.trl_micro_batch] if sizes is None else sizes
        trl = {
            f"TRL, {dtype}, micro-batch {size}": in_fresh_process(
                run_trl, replace(work, dtype=dtype), size, cache_implementation=workload.trl_cache
            )
            for dtype in arguments.trl_dtypes or arguments.dtypes
            for size in sizes
        }
        fastest = min(map(seconds_per_token, trl.values()), default=None)
        for trainer, (measurement, rate) in results.items():
            print(table_row(name, trainer, measurement, fastest, rate), flush=True)
        for trainer, measurement in trl.items():
            print(table_row(name, trainer, measurement, fastest), flush=True)
    folder.cleanup()
    for dtype, own in rates.items():
        print(f"\nThe best matrix product in {dtype}, in GFLOP/s: {', '.join(f'{rate / 1e9:.0f}' for rate in own)}")


if __name__ == "__main__":
    main()
