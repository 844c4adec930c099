"""Times a GRPO step of 4 images x 8 samples on SmolVLM-256M, in Tandem and in TRL. Both leave the tower frozen."""

import argparse
import runpy
import tempfile
import tomllib
from pathlib import Path

from harness import Work, in_fresh_process, machine, run_tandem, run_trl
from step_time import GROUP_SIZE, PROMPTS, mean, seconds_per_token, varied

RECIPES = Path(__file__).parents[1] / "recipes"
QUESTION = [{"role": "user", "content": "Describe this image in detail."}]
NEW_TOKENS = 32


def write_model(folder: str) -> None:
    """Save the model of the count-circles recipe with that recipe's processor, which both trainers then load."""
    import transformers

    model = tomllib.loads((RECIPES / "count-circles.toml").read_text())["model"]
    transformers.AutoModelForImageTextToText.from_pretrained(model["name"]).save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(model["name"], **model["processor_args"]).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one that warms up")
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", default=[8], help="the fastest sets the ratio")
    arguments = parser.parse_args()

    draw = runpy.run_path(str(RECIPES / "count-circles/task.py"))["held_out"]
    steps = 1 + arguments.steps
    rows = [{"prompt": QUESTION, "image": draw(seed, None)["image"]} for seed in range(steps * PROMPTS)]  # none twice
    print(machine(), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write_model, folder)
        work = Work(folder, rows, varied, steps, PROMPTS, GROUP_SIZE, NEW_TOKENS, 1e-6)
        ours = in_fresh_process(run_tandem, work)
        trl = {
            f"TRL, micro-batch {size}": in_fresh_process(run_trl, work, size) for size in arguments.trl_micro_batches
        }
    fastest = min(map(seconds_per_token, trl.values()))
    print("| Trainer | s/step | Tokens generated | Peak GB | Speed |\n|---|--:|--:|--:|--:|")
    for name, found in {"Tandem": ours, **trl}.items():
        cells = f"{mean(found):.1f} | {mean(found, 'tokens_generated'):,.0f} | {found.peak_gb:.2f}"
        print(f"| {name} | {cells} | {fastest / seconds_per_token(found):.1f}x |")


if __name__ == "__main__":
    main()
