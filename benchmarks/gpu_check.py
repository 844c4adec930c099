"""Checks the CUDA path on this machine's GPU, times it against TRL, and prints one table. It downloads nothing.

Each stage has a process of its own, so one that fails or hangs costs only its own rows.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import astuple
from pathlib import Path

import torch
from gpu_stages import STAGES, TWO_GPU_STAGES, Row, Workload, machine

RATIOS = [  # slower, faster, the target on an H100, whether a ratio meets it
    ("exact", "stock", "at most 1.1x", lambda ratio: ratio <= 1.1),
    ("TRL", "exact", "at least 4x", lambda ratio: ratio >= 4),
    ("exact", "TRL-vLLM", "at most 1.25x", lambda ratio: ratio <= 1.25),
]


PACKAGES = ["transformers", "accelerate", "pydantic", "tomli_w", "yaml", "rich", "psutil", "httpx", "jinja2"]
STAGE_PACKAGES = {
    "LoRA": ["peft"],
    "NF4": ["peft"],
    "server": ["starlette", "uvicorn"],
    "TRL": ["trl", "datasets"],
    "TRL-vLLM": ["trl", "datasets", "vllm"],
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def missing(modules: list[str]) -> str:
    """By the names under which they are installed."""
    absent = [module for module in modules if importlib.util.find_spec(module) is None]
    return " ".join(absent).replace("_", "-").replace("yaml", "pyyaml")


def run_stage(name: str, work: Workload) -> list[Row]:
    try:
        return STAGES[name](work)
    except Exception as error:
        traceback.print_exc()
        return [Row(name, " ".join(repr(error).split())[:200].replace("|", "/"), verdict="FAILED")]


def run_apart(name: str, work: Workload, flags: list[str], seconds: float) -> list[Row]:
    command = [sys.executable, __file__, *flags, "--stage", name, "--folder", str(work.folder)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count()))))
    gpus = visible.split(",")[: 2 if name in TWO_GPU_STAGES else 1]
    environment = os.environ | OFFLINE | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    try:
        subprocess.run(command, env=environment, stdout=sys.stderr, timeout=max(1.0, seconds), check=True)
    except subprocess.TimeoutExpired:
        return [Row(name, "out of time", verdict="FAILED")]
    except subprocess.CalledProcessError as error:
        return [Row(name, f"ended with status {error.returncode}", verdict="FAILED")]
    return [Row(*cells) for cells in json.loads((work.folder / f"{name}.json").read_text())]


def ratios(results: dict[str, list[Row]]) -> list[Row]:
    seconds = {name: row.seconds for name, rows in results.items() for row in rows if row.seconds}
    rows = []
    for slower, faster, target, meets in RATIOS:
        if slower in seconds and faster in seconds:
            ratio = seconds[slower] / seconds[faster]
            rows.append(Row(f"Time, {slower} / {faster}", f"{ratio:.2f}x", target, "met" if meets(ratio) else "missed"))
    return rows


def main(flags: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a rehearsal at a size that a CPU can run")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time for all stages together")
    parser.add_argument("--only", nargs="+", choices=list(STAGES), default=list(STAGES), help="stages to run")
    parser.add_argument("--one-process", action="store_true", help="for a debugger or a profiler")
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments, started = parser.parse_args(flags), time.monotonic()
    if not arguments.tiny and not torch.cuda.device_count():
        parser.error("PyTorch sees no CUDA device. Pass --tiny to rehearse on the CPU.")
    if absent := missing([*PACKAGES, "triton" if torch.cuda.device_count() else "numba"]):
        parser.error(f"Install these first: {absent}. docs/gpu.md says how, without a network.")
    if arguments.stage:
        rows = run_stage(arguments.stage, Workload.of(arguments.folder, arguments.tiny))
        (arguments.folder / f"{arguments.stage}.json").write_text(json.dumps([astuple(row) for row in rows]))
        return 0

    lacking = {name: absent for name in arguments.only if (absent := missing(STAGE_PACKAGES.get(name, [])))}
    results = {name: [Row(name, f"needs {absent}", verdict="skipped")] for name, absent in lacking.items()}
    for name, absent in lacking.items():
        print(f"The {name} stage will be skipped. Install these to run it: {absent}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        work = Workload.of(Path(folder), arguments.tiny)
        for name in (name for name in arguments.only if name not in lacking):
            left = 60 * arguments.minutes - (time.monotonic() - started)
            limit = min(left, 30 * arguments.minutes)
            results[name] = run_stage(name, work) if arguments.one_process else run_apart(name, work, flags, limit)
            for row in results[name]:
                print(f"{time.monotonic() - started:4.0f} s  {row.markdown()}", file=sys.stderr, flush=True)
    rows = [row for stage in results.values() for row in stage] + ratios(results)
    print(f"{machine()}\n{work}\n\n| Check | Result | Target | Verdict |\n|---|---|---|---|")
    print(*(row.markdown() for row in rows), sep="\n")
    return int(any(row.verdict == "FAILED" for row in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
