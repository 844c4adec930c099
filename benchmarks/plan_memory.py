"""Compares `tandem plan` with the peak resident memory of real runs: two small steps in each layout.

The second step is the first to hold activations and the optimizer's state together. Needs Linux.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
LAYOUTS = {
    "one process": [],
    "LoRA": ["--lora.rank=16"],
    "KL, checkpointing": ["--algorithm.beta=0.1", "--trainer.activation_checkpointing=true"],
    "replicas = 2": ["--trainer.parallel.replicas=2"],
    "shard = 2": ["--trainer.parallel.shard=2"],
    "sequence = 2": ["--trainer.parallel.sequence=2"],
    "tensor": ["--trainer.parallel.tensor={kv_heads}", "--generator.parallel.tensor={kv_heads}"],
    "one server": ["--generator.placement=separate"],
}
CONFIG = """
model.name = "{model}"
data.train = "rows.jsonl"
rewards = [{{function = "reward.py:position"}}]
rollout = {{prompts_per_step = 2, group_size = 4, max_new_tokens = 16}}
run = {{dir = "run", steps = 2}}
"""
REWARD = "def position(completions, **kwargs):\n    return [float(index) for index in range(len(completions))]\n"
PROMPT = "Write a long story about {}. " + "Mention the weather, the harbour and a lost key. " * 15
TANDEM = [sys.executable, "-m", "tandem"]


def measure(command: list[str]) -> dict[str, float]:
    """The highest peak of any process in each role, in GiB."""
    peaks = {"trainer": 0.0, "generator": 0.0}
    with tempfile.TemporaryFile("w+") as log:
        leader = psutil.Popen(command, stdout=log, stderr=log)
        while leader.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # one of them has just ended
                for process in (leader, *leader.children(recursive=True)):
                    role = "generator" if "serve" in process.cmdline() else "trainer"
                    kib = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                    peaks[role] = max(peaks[role], int(kib) / 2**20)
            time.sleep(0.2)
        if leader.returncode:
            log.seek(0)
            sys.exit(log.read())
    return peaks


def compare(model: str, layout: str, kv_heads: int) -> list[float]:
    errors = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = (json.dumps({"prompt": PROMPT.format(topic)}) for topic in ("a cat", "a ship", "a king", "a fox"))
        (folder / "rows.jsonl").write_text("\n".join(rows))
        (folder / "reward.py").write_text(REWARD)
        (folder / "config.toml").write_text(CONFIG.format(model=model))
        arguments = [str(folder / "config.toml"), *(flag.format(kv_heads=kv_heads) for flag in LAYOUTS[layout])]
        plan = json.loads(subprocess.check_output([*TANDEM, "plan", *arguments, "--json"]))
        peaks = measure([*TANDEM, "train", *arguments])
    for role in plan["roles"]:
        planned, measured = role["memory_gb"]["peak"], peaks[role["name"]]
        errors.append(planned / measured - 1)
        cells = [model.rpartition("/")[2], layout, role["name"], f"{planned:.2f}", f"{measured:.2f}"]
        print(f"| {' | '.join(cells)} | {errors[-1]:+.0%} |", flush=True)
    return errors


def main() -> None:
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="hub names")
    parser.add_argument("--layouts", nargs="+", default=list(LAYOUTS), choices=LAYOUTS)
    arguments = parser.parse_args()
    print("| Model | Layout | Process | Planned, GiB | Measured, GiB | Error |\n|---|---|---|---|---|---|")
    errors = []
    for model in arguments.models:
        kv_heads = json.loads(Path(hf_hub_download(model, "config.json")).read_text())["num_key_value_heads"]
        errors += [error for layout in arguments.layouts for error in compare(model, layout, kv_heads)]
    print(f"\nLargest error: {max(map(abs, errors)):.0%}; the target is 20%.")


if __name__ == "__main__":
    main()
