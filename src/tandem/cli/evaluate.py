"""Score the model on data.eval, and print the metrics as JSON."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tandem.cli.report import check_output
from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.monitor.reading import records
from tandem.run.folder import json_line, write_samples
from tandem.run.start import open_sampler


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flag of `tandem eval`."""
    parser.add_argument("--output", metavar="FILE", help="save the samples in this .jsonl file, as in a run's evals/")


def run(config: Config, arguments: Namespace) -> None:
    """Evaluate, print the metrics, and save the samples if asked to."""
    target = None if arguments.output is None else _samples_file(arguments.output)
    with open_sampler(config, needs="eval") as (session, sampler):
        groups, metrics = session.evaluate(sampler, session.state)
    print(json_line(metrics), end="")
    if target:
        write_samples(target, groups)


def _samples_file(name: str) -> Path:
    """Only earlier samples may be replaced: the data and the metrics are .jsonl files too."""
    target = Path(name).expanduser()
    check_output(target, "a JSON Lines", (".jsonl",), "samples.jsonl")
    if target.is_file() and target.stat().st_size:
        with target.open("rb") as lines:
            if not {"group", "completion_ids"} <= next(records(lines), {}).keys():
                raise InputError(f"--output: {target} holds something other than samples. Name another file.")
    return target
