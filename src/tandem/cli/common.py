"""What the commands that load a model have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

from tandem.config.schema import Config
from tandem.inputs import Inputs, Supplied

if TYPE_CHECKING:
    from tandem.job import Job


@contextmanager
def open_job(config: Config, needs: Literal["train", "eval"] | None) -> Iterator["Job"]:
    with Inputs(config, Supplied(), needs) as inputs:
        from tandem.job import Job  # only now, so that mistakes are reported before PyTorch loads
        from tandem.threads import threads

        with threads(config.run.threads):
            yield Job(inputs)
