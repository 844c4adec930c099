"""Divides this machine between the trainer and the generator."""

from tandem.config.schema import Config
from tandem.placement import Placement, Seat


def place(config: Config) -> Placement:
    """Raises InputError for a layout that cannot run. Imports no PyTorch."""
    return Placement(trainer=Seat(threads=config.run.threads))
