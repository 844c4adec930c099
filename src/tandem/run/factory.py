"""Opens the generator that the config and the placement call for."""

from pathlib import Path
from typing import TYPE_CHECKING

from tandem.config.schema import Config
from tandem.types import Generator, Placement

if TYPE_CHECKING:
    from tandem.trainer.learner import Learner


def open_generator(config: Config, placement: Placement, learner: "Learner", folder: Path) -> Generator:
    """`folder` is for the servers' logs and weights."""
    if placement.generation == "shared" and config.generator.engine == "builtin":
        return learner.shared_generator()
    from tandem.servers.pool import ServerPool

    return ServerPool(config, placement, learner, folder.absolute() / "servers")
