"""Times a GRPO step of 4 images x 8 samples on SmolVLM-256M, in Tandem and in TRL. Both leave the tower frozen."""

import argparse
import runpy
import tempfile
from dataclasses import replace
from pathlib import Path

from harness import Work, add_dtypes, in_fresh_process, machine, run_tandem, run_trl
from step_time import GROUP_SIZE, PROMPTS, mean, seconds_per_token, varied

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TASK = Path(__file__).parents[1] / "recipes/count-circles/task.py"
QUESTION = [{"role": "user", "content": "Describe this image in detail."}]
NEW_TOKENS = 32


def write_model(folder: str, side: int) -> None:
    """Save the model with a processor that makes one tile of so many pixels. Both trainers then load that."""
    import transformers

    size = {"longest_edge": side}
    tile = {"do_image_splitting": False, "size": size, "max_image_size": size, "image_seq_len": (side // 64) ** 2}
    transformers.AutoModelForImageTextToText.from_pretrained(MODEL).save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(MODEL, **tile).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512, help="an image's pixels; the model was trained on 512")
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one that warms up")
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", default=[8], help="the fastest sets the ratio")
    add_dtypes(parser)
    arguments = parser.parse_args()

    draw = runpy.run_path(str(TASK))["held_out"]
    steps = 1 + arguments.steps
    rows = [{"prompt": QUESTION, "image": draw(seed, None)["image"]} for seed in range(steps * PROMPTS)]  # none twice
    print(machine(), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write_model, folder, arguments.side)
        work = Work(folder, rows, varied, steps, PROMPTS, GROUP_SIZE, NEW_TOKENS, 1e-6)
        works = [replace(work, dtype=dtype) for dtype in arguments.dtypes]
        ours = {f"Tandem, {each.dtype}": in_fresh_process(run_tandem, each) for each in works}
        trl = {
            f"TRL, {each.dtype}, micro-batch {size}": in_fresh_process(run_trl, each, size)
            for each in works
            for size in arguments.trl_micro_batches
        }
    fastest = min(map(seconds_per_token, trl.values()))
    print("| Trainer | s/step | Tokens generated | Peak GB | Speed |\n|---|--:|--:|--:|--:|")
    for name, found in (ours | trl).items():
        cells = f"{mean(found):.1f} | {mean(found, 'tokens_generated'):,.0f} | {found.peak_gb:.2f}"
        print(f"| {name} | {cells} | {fastest / seconds_per_token(found):.1f}x |")


if __name__ == "__main__":
    main()
