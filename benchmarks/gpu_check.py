"""Checks and times one part of the CUDA path on this machine's GPU, within ten minutes. It downloads nothing.

Each stage has a process of its own, so one that fails or hangs costs only its own rows.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import torch
from gpu_stages import PARTS, STAGES, TWO_GPU_STAGES, Row, Workload, machine

RATIOS = [  # slower, faster, the target on an H100, whether a ratio meets it
    ("TRL", "exact", "at least 4x", lambda ratio: ratio >= 4),
    ("exact", "TRL-vLLM", "at most 1.25x", lambda ratio: ratio <= 1.25),
]


PACKAGES = ["transformers", "accelerate", "pydantic", "tomli_w", "ruamel", "rich", "psutil", "httpx", "jinja2"]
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
    return " ".join(absent).replace("_", "-").replace("ruamel", "ruamel.yaml")


def run_stage(name: str, work: Workload) -> Iterator[Row]:
    try:
        yield from STAGES[name](work)
    except Exception as error:
        traceback.print_exc()
        yield Row(name, explain(error), verdict="FAILED")


def explain(error: Exception) -> str:
    """Give an error in one line, with the last place in Tandem that it passed, other than the launch of a kernel."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "/src/tandem/" in frame.filename and frame.name != "launch"] or frames
    place = f"{Path(own[-1].filename).name}:{own[-1].lineno}"
    return f"{textwrap.shorten(repr(error), 300)} at {place}".replace("|", "/")


def run_apart(name: str, work: Workload, seconds: float) -> list[Row]:
    """Run a stage in a process of its own. If that dies, the rows that it has written say how far it came."""
    file = work.folder / f"{name}.jsonl"
    file.touch()
    command = [sys.executable, __file__, *["--tiny"] * work.tiny, "--stage", name, "--folder", str(work.folder)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count()))))
    gpus = visible.split(",")[: 2 if name in TWO_GPU_STAGES else 1]
    environment = os.environ | OFFLINE | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    end = None
    try:
        subprocess.run(command, env=environment, stdout=sys.stderr, timeout=max(1.0, seconds), check=True)
    except subprocess.TimeoutExpired:
        end = f"ran out of its {seconds:.0f} s, which --minutes raises"
    except subprocess.CalledProcessError as error:
        end = f"ended with status {error.returncode}"
    rows = [Row(*json.loads(line)) for line in file.read_text().splitlines()]
    if end:
        rows.append(Row(name, f"{end}, after: {rows[-1].check}" if rows else end, verdict="FAILED"))
    return rows


def ratios(results: dict[str, list[Row]]) -> list[Row]:
    seconds = {name: row.seconds for name, rows in results.items() for row in rows if row.seconds}
    rows = []
    for slower, faster, target, meets in RATIOS:
        if slower in seconds and faster in seconds:
            ratio = seconds[slower] / seconds[faster]
            rows.append(Row(f"Time, {slower} / {faster}", f"{ratio:.2f}x", target, "met" if meets(ratio) else "missed"))
    return rows


def report(rows: list[Row], work: Workload) -> str:
    """The table, and then all that a bug report needs: the machine, the versions and what failed."""
    table = ["| Check | Result | Target | Verdict |", "|---|---|---|---|", *(row.markdown() for row in rows)]
    counts = Counter(row.verdict for row in rows if row.verdict)
    failures = [f"FAILED {row.check}: {row.result}" for row in rows if row.verdict == "FAILED"]
    summary = ", ".join(f"{count} {verdict.lower()}" for verdict, count in counts.items())
    steps = [str(work), ""] if any(row.seconds for row in rows) else []
    return "\n".join([*steps, *table, "", "For a bug report:", machine(), f"Checks: {summary}", *failures])


def main(flags: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(PARTS), default="kernels")
    parser.add_argument("--only", nargs="+", choices=list(STAGES), help="stages to run in place of a part")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time for all stages together")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal at a size that a CPU can run")
    parser.add_argument("--one-process", action="store_true", help="for a debugger or a profiler")
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments, started = parser.parse_args(flags), time.monotonic()
    if not arguments.tiny and not torch.cuda.device_count():
        parser.error("PyTorch sees no CUDA device. Pass --tiny to rehearse on the CPU.")
    if absent := missing([*PACKAGES, "triton" if torch.cuda.device_count() else "numba"]):
        parser.error(f"Install these first: {absent}. docs/gpu.md says how, without a network.")
    if arguments.stage:
        with (arguments.folder / f"{arguments.stage}.jsonl").open("a") as file:
            for row in run_stage(arguments.stage, Workload.of(arguments.folder, arguments.tiny)):
                print(json.dumps(astuple(row)), file=file, flush=True)
        return 0

    stages = arguments.only or PARTS[arguments.part]
    lacking = {name: absent for name in stages if (absent := missing(STAGE_PACKAGES.get(name, [])))}
    results = {name: [Row(name, f"needs {absent}", verdict="skipped")] for name, absent in lacking.items()}
    stages = [name for name in stages if name not in lacking]
    with tempfile.TemporaryDirectory() as folder:
        work = Workload.of(Path(folder), arguments.tiny)
        for name in stages:
            left = 60 * arguments.minutes - (time.monotonic() - started)
            limit = left if name == stages[-1] else 0.6 * left  # one that hangs leaves time for the others
            results[name] = list(run_stage(name, work)) if arguments.one_process else run_apart(name, work, limit)
            print(f"The stage {name} ended after {time.monotonic() - started:.0f} s.", file=sys.stderr, flush=True)
    rows = [row for stage in results.values() for row in stage] + ratios(results)
    print(report(rows, work))
    return int(any(row.verdict == "FAILED" for row in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
