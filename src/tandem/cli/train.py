"""Train a model and save it in the run folder."""

from argparse import ArgumentParser, Namespace

import tandem
from tandem.config.schema import Config


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--restart", action="store_true", help="move an earlier run in run.dir aside and begin anew")


def run(config: Config, arguments: Namespace) -> None:
    tandem.train(config, restart=arguments.restart)
