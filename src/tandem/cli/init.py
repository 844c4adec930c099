"""Write a starter project: a config, a reward and data that `tandem train` runs as they are."""

import os
import shlex
from argparse import ArgumentParser, Namespace
from importlib.resources import files
from pathlib import Path

from tandem.errors import InputError
from tandem.system.terminal import printable

STARTER = {
    "config.toml": "the model and the settings",
    "reward.py": "scores each completion",
    "train.jsonl": "the prompts to train on",
    "test.jsonl": "held-out prompts",
}


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `tandem init`."""
    parser.add_argument("dir", metavar="DIR", help="made if it is not there; no file in it is overwritten")


def run(arguments: Namespace) -> None:
    """Copy the starter project into the folder, and say how to train it."""
    folder = Path(arguments.dir).expanduser()
    if taken := [name for name in STARTER if os.path.lexists(folder / name)]:
        raise InputError(f"{folder} already has {', '.join(taken)}, so nothing was written. Name another folder.")
    contents = {name: (files("tandem") / "starter" / name).read_bytes() for name in STARTER}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            with (folder / name).open("xb") as file:
                file.write(content)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from None
    listing = "".join(f"  {name:<13}{purpose}\n" for name, purpose in STARTER.items())
    command = shlex.join(["tandem", "train", str(folder / "config.toml")])
    print(printable(f"Wrote to {folder}:\n{listing}\nTrain with:\n  {command}"))
