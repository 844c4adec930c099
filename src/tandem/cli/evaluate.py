"""Score the model on data.eval, and print the metrics as JSON."""

from argparse import ArgumentParser, Namespace

from tandem.config.schema import Config
from tandem.run.folder import json_line
from tandem.run.startup import open_job


def add_arguments(parser: ArgumentParser) -> None:
    """It has none of its own."""


def run(config: Config, arguments: Namespace) -> None:
    with open_job(config, needs="eval") as job:
        _, metrics = job.sampler.evaluate(job.eval_prompts, job.state)
    print(json_line(metrics), end="")
