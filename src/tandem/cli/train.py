"""Train a model and save it in the run folder. The same command again continues the run."""

from argparse import ArgumentParser, Namespace

from tandem.api import train
from tandem.config.schema import Config


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `tandem train`."""
    parser.add_argument("--restart", action="store_true", help="move an earlier run in run.dir aside and begin anew")
    parser.add_argument(
        "--accept-changes", action="store_true", help="go on with the run although its config, data or rewards changed"
    )


def run(config: Config, arguments: Namespace) -> None:
    """Train, or resume the run in the run folder."""
    train(config, restart=arguments.restart, accept_changes=arguments.accept_changes)
