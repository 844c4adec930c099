"""Counts the launches, host waits, bytes and peak memory of two training steps on a pretended GPU. It needs no GPU.

    python benchmarks/gpu_counts.py qwen2.5-7b --memory-gb 24 --detail lora.rank=16 rollout.max_new_tokens=1024

Every sample reaches its limit. From a test, use `tests.pretended.run.count(model, overrides, Gpu(24))`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tandem.config.keys import parse_value
from tests.launch.shapes import SHAPES
from tests.pretended import run
from tests.pretended.device import GIB, Gpu, obstacle

ROWS = {
    "start-up": "Start-up",
    "generation": "Generating a batch",
    "graph": "A decode step",
    "gradient": "An update's gradient",
    "micro-batch": "A micro-batch",
    "optimizer": "The optimizer's step",
    "run": "The whole run",
}
SMALL_BATCH = {"rollout.prompts_per_step": 2, "rollout.max_new_tokens": 128}


def show(report: run.Report, detail: bool) -> None:
    print("\n| The fullest of each | Launches | Host waits | GB outside products and attention | GiB before | Peak |")
    print("|---|--:|--:|--:|--:|--:|")
    for section in filter(report.sections.get, ROWS):
        counts = max(reversed(report.sections[section]), key=lambda counts: counts.peak)
        tokens = f" of {counts.tokens:,} tokens" if counts.tokens else ""
        print(
            f"| {ROWS[section]}{tokens} | {counts.launches.total():,} | {counts.waits.total():,} "
            f"| {counts.traffic.total() / 1e9:,.2f} | {counts.before / GIB:.2f} | {counts.peak / GIB:.2f} |"
        )
        if detail and section in ("graph", "micro-batch"):
            for kernel, launches in counts.launches.most_common():
                print(f"| - {kernel} | {launches:,} | | {counts.traffic[kernel] / 1e9:.2f} | | |")
            for place, waits in counts.waits.most_common():
                print(f"| - {place} | | {waits} | | | |")
    print(f"\nThe KV cache had room for {report.cache_tokens:,} tokens.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="config keys")
    parser.add_argument("--recipe", help="a config to start from; without one, 2 prompts x 8 samples of 128 tokens")
    parser.add_argument("--memory-gb", type=float, default=80, help="the GPU's GiB")
    parser.add_argument("--capability", default="9.0", help="the GPU's compute capability")
    parser.add_argument("--prompt-tokens", type=int, default=300)
    parser.add_argument("--layers", type=int, help="fewer layers than the model has, for a quicker look")
    parser.add_argument("--servers", type=int, help="count one of so many built-in servers, and not the trainer")
    parser.add_argument("--detail", action="store_true", help="list each kernel of a decode step and a micro-batch")
    arguments = parser.parse_intermixed_args()
    if reason := obstacle():
        parser.error(reason)
    pairs = (override.partition("=") for override in arguments.overrides)
    overrides = ({} if arguments.recipe else SMALL_BATCH) | {key: parse_value(key, text) for key, _, text in pairs}
    architecture = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    gpu = Gpu(arguments.memory_gb, tuple(map(int, arguments.capability.split("."))))
    with tempfile.TemporaryDirectory() as folder:
        file = run.write_config(
            Path(folder), arguments.model, overrides, arguments.recipe, arguments.prompt_tokens, **architecture
        )
        show(run.serve(file, gpu, arguments.servers) if arguments.servers else run.train(file, gpu), arguments.detail)


if __name__ == "__main__":
    main()
