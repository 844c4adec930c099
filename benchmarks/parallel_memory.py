"""Memory per rank: activations against `sequence`, and weights and optimizer against `shard`. Linux only.

python benchmarks/parallel_memory.py [--model NAME] [--tokens N]
"""

import argparse
import ctypes
import gc
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import MODEL, resident_bytes

from tandem.types import Episode, Group, Prompt, Tokens, TrainRow

MB = 1e6


class Gauge:
    """On each rank. It reads what the kernel says of the process, not what the program believes."""

    def read(self) -> list[list[int]]:
        """Each rank's memory now, and its peak since the last reading."""
        from tandem.ranks import channel

        peak = resident_bytes("VmHWM")
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return channel.exchange([resident_bytes("VmRSS"), peak])


def measure(arguments: argparse.Namespace, axis: str, size: int) -> dict[str, float]:
    import tandem
    from tandem.model.loading import load_tokenizer
    from tandem.ranks.commands import Mirrored
    from tandem.trainer.learner import Learner

    def update(learner: Any, tokens: int) -> None:
        ids = random.Random(0).choices(range(50), k=tokens + 1)
        prompt, completion = ids[: tokens // 8], ids[tokens // 8 :]
        zeros, ones = [0.0] * len(completion), [1.0] * len(completion)
        row = TrainRow(Tokens(prompt), completion, logprobs={"sampler": zeros}, advantages=ones)
        asked = Prompt(prompt, "")
        for update in learner.updates([Group(asked, [Episode(asked, [], rows=[row])])], version=0):
            learner.backward(update)
            if axis != "sequence":  # spares every rank AdamW's state, which is no activation
                learner.optimizer_step()
        learner.release_memory()

    def build(name: str) -> Any:
        config = tandem.load_config({"model": {"name": name}}, {f"trainer.parallel.{axis}": size})
        learner = Learner(config, tokenizer)
        learner.begin_training(2)
        return learner

    def growth(before: list[list[int]], after: list[list[int]], peak: bool) -> float:
        return max(later[peak] - earlier[0] for earlier, later in zip(before, after, strict=True)) / MB

    gauge = Mirrored(size, Gauge)
    tokenizer = load_tokenizer(tandem.load_config({"model": {"name": arguments.model}}).model)
    with tempfile.TemporaryDirectory() as folder:  # imports and kernels load now, on a model that weighs nothing
        save_miniature(arguments.model, folder)
        update(build(folder), 16)
    empty = gauge.call(Gauge.read)
    learner = build(arguments.model)
    loaded = gauge.call(Gauge.read)
    update(learner, 16)
    ready = gauge.call(Gauge.read)
    if axis == "sequence":
        update(learner, arguments.tokens)
        return {"activations": growth(ready, gauge.call(Gauge.read), peak=True)}
    with tempfile.TemporaryDirectory() as folder:
        learner.save_model(Path(folder))
    return {
        "weights": growth(empty, loaded, peak=False),
        "with gradients and AdamW": growth(empty, ready, peak=False),
        "peak while starting": growth(empty, loaded, peak=True),
        "extra while saving": growth(ready, gauge.call(Gauge.read), peak=True),
    }


def save_miniature(name: str, folder: str) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    config.update({"num_hidden_layers": 1, "vocab_size": 50, "hidden_size": 2 * config.num_attention_heads})
    config.update({"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "intermediate_size": 8})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def run_rank(arguments: argparse.Namespace) -> None:
    import torch.distributed as dist

    from tandem.ranks import commands

    axis, size, rank, store = arguments.rank
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=int(size))
    if int(rank):
        commands.follow()
    else:
        print(json.dumps(measure(arguments, axis, int(size))))
        commands.dismiss()
    dist.destroy_process_group()


def in_fresh_ranks(axis: str, size: int) -> dict[str, float]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        commands = [[*sys.argv, "--rank", axis, str(size), str(rank), f"{folder}/store"] for rank in range(size)]
        ranks = [subprocess.Popen([sys.executable, *c], env=environment, stdout=subprocess.PIPE) for c in commands]
        try:
            return json.loads(ranks[0].communicate()[0].splitlines()[-1])
        finally:
            for process in ranks:
                process.kill()
                process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=4093, help="the length of the long sample")
    parser.add_argument("--axes", nargs="+", choices=["sequence", "shard"], default=["sequence", "shard"])
    parser.add_argument("--rank", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank:
        return run_rank(arguments)
    for axis in arguments.axes:
        alone = in_fresh_ranks(axis, 1)
        print(f"\n| `{axis}` | " + " | ".join(alone) + " |\n" + "|---" * (1 + len(alone)) + "|")
        for size in (1, 2, 4):
            figures = alone if size == 1 else in_fresh_ranks(axis, size)
            cells = (f"{value:.0f} MB ({value / max(alone[name], 1):.2f})" for name, value in figures.items())
            print(f"| {size} | " + " | ".join(cells) + " |", flush=True)
    return None


if __name__ == "__main__":
    main()
