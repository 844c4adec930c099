"""Times a GRPO step on Tandem and on TRL in turn: 4 GSM8K prompts x 8 samples x 64 new tokens, in float32."""

import argparse
import zlib
from pathlib import Path
from statistics import fmean
from typing import Any

from harness import Measurement, Rows, Work, in_fresh_process, machine, read_rows, run_tandem, run_trl

PROMPTS, GROUP_SIZE, NEW_TOKENS = 4, 8, 64
WORKED_EXAMPLES = {"short": 0, "long": 4}
TRL_MICRO_BATCHES = {"short": [8], "long": [2]}  # the fastest in trials on two cores
WARM_UP = [{"prompt": [{"role": "user", "content": "Tell a story."}]}] * PROMPTS


def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs between any two completions, so that Tandem can skip none of them."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def prompts(problems: Rows, examples: int, count: int) -> Rows:
    shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in problems[:examples])
    questions = (row["question"] for row in problems[max(WORKED_EXAMPLES.values()) :][:count])
    texts = (f"{shots}Question: {question}\nAnswer:" if examples else question for question in questions)
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def seconds(measurement: Measurement) -> float:
    return fmean(step.seconds for step in measurement.steps[1:])


def table_row(workload: str, name: str, measurement: Measurement, fastest_trl: float | None) -> str:
    steps = measurement.steps[1:]
    cells = [
        workload,
        name,
        f"{seconds(measurement):.1f}",
        f"{fmean(step.generation_seconds for step in steps) / seconds(measurement):.0%}",
        f"{fmean(step.tokens_generated for step in steps):,.0f}",
        f"{fmean(step.tokens_processed for step in steps):,.0f}",
        f"{measurement.peak_gb:.1f}",
        f"{fastest_trl / seconds(measurement):.1f}x" if fastest_trl else "",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl, or the folder that holds it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKED_EXAMPLES), default=list(WORKED_EXAMPLES))
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one that warms up")
    parser.add_argument("--trl-micro-batches", type=int, nargs="*", help="sizes to try; the fastest sets the ratio")
    arguments = parser.parse_args()
    problems = read_rows(arguments.data / "train.jsonl" if arguments.data.is_dir() else arguments.data)

    print(machine(), end="\n\n")
    print("| Work | Trainer | s/step | Generating | Tokens generated | Tokens processed | Peak GB | Speed |")
    print("|---|---|--:|--:|--:|--:|--:|--:|", flush=True)
    for workload in arguments.workloads:
        rows = WARM_UP + prompts(problems, WORKED_EXAMPLES[workload], arguments.steps * PROMPTS)
        work = Work(arguments.model, rows, varied, 1 + arguments.steps, PROMPTS, GROUP_SIZE, NEW_TOKENS, lr=1e-6)
        results = {"Tandem": in_fresh_process(run_tandem, work)}
        sizes = TRL_MICRO_BATCHES[workload] if arguments.trl_micro_batches is None else arguments.trl_micro_batches
        trl = {f"TRL, micro-batch {size}": in_fresh_process(run_trl, work, size) for size in sizes}
        fastest = min(map(seconds, trl.values()), default=None)
        for name, measurement in (results | trl).items():
            print(table_row(workload, name, measurement, fastest), flush=True)


if __name__ == "__main__":
    main()
