"""From a config to a job. Whatever can be checked without PyTorch is checked before it is imported."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tandem.config.schema import Config
from tandem.launch.devices import place
from tandem.launch.ranks import Ranks
from tandem.run.inputs import Inputs, Supplied
from tandem.servers.checks import check_generator
from tandem.system.heavy_imports import heavy_imports
from tandem.types import Placement

if TYPE_CHECKING:
    from tandem.run.job import Job

Needs = Literal["train", "eval"] | None


@dataclass(frozen=True)
class Startup:
    inputs: Inputs
    placement: Placement
    ranks: Ranks
    cleanup: ExitStack

    def load(self) -> "Job":
        self.ranks.start()
        with heavy_imports():
            from tandem.run.job import Job
            from tandem.system.threads import threads

        self.cleanup.enter_context(threads(self.placement.trainer.threads))
        return Job(self.inputs)


@contextmanager
def starting(config: Config, supplied: Supplied, needs: Needs) -> Iterator[Startup]:
    placement = place(config)
    check_generator(config)
    with ExitStack() as cleanup:
        ranks = cleanup.enter_context(Ranks(config.trainer.parallel.processes, placement.trainer))
        yield Startup(cleanup.enter_context(Inputs(config, supplied, needs)), placement, ranks, cleanup)


@contextmanager
def open_job(config: Config, needs: Needs, supplied: Supplied | None = None) -> Iterator["Job"]:
    """A job that is ready to sample, for what writes no run folder."""
    with starting(config, supplied or Supplied(), needs) as startup, tempfile.TemporaryDirectory() as folder:
        job = startup.load()
        with job.generating(startup.placement, Path(folder)):
            job.generator.publish(0)
            yield job
