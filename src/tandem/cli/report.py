"""Write one HTML page with the curves and samples of a run, or of several overlaid."""

import os
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tandem.errors import InputError, TandemError
from tandem.monitor.reading import step_files
from tandem.monitor.report import write_report
from tandem.system.terminal import printable


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `tandem report`."""
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR", help="a run folder; the run may still be going")
    parser.add_argument("--output", metavar="FILE", help="default: RUN_DIR/report.html; for several, comparison.html")
    parser.add_argument("--steps", metavar="N[-M]", help="hold the samples of these steps, in place of those that fit")


def run(arguments: Namespace) -> None:
    """Write the page, and print its path."""
    folders = list(dict.fromkeys(map(_run_folder, arguments.run_dirs)))
    steps = None if arguments.steps is None else _steps(arguments.steps, folders)
    default = folders[0] / ("report.html" if len(folders) == 1 else "comparison.html")
    target = Path(arguments.output).expanduser() if arguments.output else default
    check_output(target, "an HTML", (".html", ".htm"), default.name)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_report(folders, target, steps)
    except OSError as error:
        raise TandemError(f"{target} was not written: {error}") from None
    print(printable(str(target)))


def check_output(target: Path, kind: str, suffixes: tuple[str, ...], example: str) -> None:
    """Raise InputError unless `--output` names a file of this kind, in a place that can be written to."""
    if target.suffix.lower() not in suffixes or target.is_dir():
        folder = target if target.is_dir() else target.parent
        raise InputError(f"--output: {target} is not the name of {kind} file. Try {folder / example}.")
    nearest = next(folder for folder in target.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that can be written to. Name another place with --output.")


def _run_folder(name: str) -> Path:
    folder = Path(name).expanduser().resolve()
    if not (folder / "metrics.jsonl").is_file():
        inner = min(folder.glob("*/metrics.jsonl"), default=None)
        hint = f"Did you mean {inner.parent}?" if inner else "Name the run.dir of a run that has started."
        raise InputError(f"{name} is not a run folder: there is no metrics.jsonl in it. {hint}")
    return folder


def _steps(text: str, folders: list[Path]) -> range:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not match or not (steps := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise InputError(f"--steps: {text!r} is not a step or a range of steps. Write 120, or 100-150.")
    saved = {step for folder in folders for name in ("rollouts", "evals") for step in step_files(folder / name)}
    if not any(step in steps for step in saved):
        hint = f"Choose from {min(saved)}-{max(saved)}." if saved else "None were saved; see run.save_rollouts."
        raise InputError(f"--steps: there are no samples of {text}. {hint}")
    return steps
