"""Make a new run from any step of an old one, with other settings if they are given."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tandem.errors import printable
from tandem.run.fork import fork


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `tandem fork`."""
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run folder, which stays as it is")
    parser.add_argument("new_dir", metavar="NEW_DIR", help="a new or empty folder")
    parser.add_argument("--step", type=int, metavar="N", required=True, help="the last step that the two runs share")


def run(arguments: Namespace) -> None:
    """Write the folder, and say how to go on from it."""
    run_dir, new_dir = (Path(name).expanduser().resolve() for name in (arguments.run_dir, arguments.new_dir))
    fork(run_dir, new_dir, arguments.step, arguments.overrides)
    print(printable(f"The fork is at step {arguments.step}. To go on from it: tandem train {new_dir / 'config.toml'}"))
