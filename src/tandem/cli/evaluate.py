"""Score the model on data.eval, and print the metrics as JSON."""

from argparse import ArgumentParser, Namespace

from tandem.config.schema import Config
from tandem.run.folder import json_line
from tandem.run.start import open_sampler


def add_arguments(parser: ArgumentParser) -> None:
    """It has none of its own."""


def run(config: Config, arguments: Namespace) -> None:
    """Evaluate once, and print the metrics."""
    with open_sampler(config, needs="eval") as (session, sampler):
        _, metrics = sampler.evaluate(session.eval_prompts, session.state)
    print(json_line(metrics), end="")
