"""Repeat one step of a run, check it against the log, and list its groups by the size of their gradient."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from tandem.run.replay import explain_step
from tandem.run.stored_run import StoredRun
from tandem.system.terminal import excerpt, number, question
from tandem.types import Group


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `tandem replay`."""
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run folder; the run may still be going")
    parser.add_argument("--step", type=int, metavar="N", required=True, help="the step to explain")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with the completions too")


def run(arguments: Namespace) -> None:
    """Print the step's groups, the one with the largest gradient first."""
    stored = StoredRun(Path(arguments.run_dir).expanduser().resolve())
    groups = [_described(index, *each) for index, each in enumerate(explain_step(stored, arguments.step))]
    groups.sort(key=lambda group: -group["grad_norm"])
    step = {name: stored.steps[arguments.step][name] for name in ("step", "loss", "grad_norm")}
    if arguments.json:
        print(json.dumps(step | {"groups": groups}))
        return
    print(f"Step {step['step']} repeats bit for bit. Its gradient has the norm {step['grad_norm']:.3f}.")
    for group in groups:
        print(f"\ngroup {group['group']}  gradient {group['grad_norm']:.3f}  {excerpt(group['source'])}")
        print(f"  prompt   {excerpt(group['prompt'], 100)}")
        print(f"  rewards  {' '.join(number(reward) for reward in group['rewards'])}")


def _described(index: int, group: Group, norm: float) -> dict[str, Any]:
    return {
        "group": index,
        "grad_norm": norm,
        "source": group.prompt.where,
        "prompt": question(group.prompt),
        "rewards": [sample.reward for sample in group.samples],
        "advantages": [sample.advantage for sample in group.samples],
        "completions": [sample.text for sample in group.samples],
    }
