"""Starts the ranks of a trainer or a server, or joins those that the user's launcher started."""

from typing import Any, Self

from tandem.config.schema import Config
from tandem.placement import Seat


def fit_to_launcher(config: Config) -> Config:
    """The config with the layout that the user's torchrun or `accelerate launch` asks for, if there is one."""
    return config


def is_follower() -> bool:
    """Whether the user's launcher started this process as a rank other than 0."""
    return False


def follow(model: Any = None, reference_model: Any = None) -> None:
    """Join rank 0, and carry out its commands until it leaves its `Ranks`."""


class Ranks:
    """Rank 0's hold on the other ranks. Leaving it dismisses them, whether or not it was started."""

    def __init__(self, count: int, seat: Seat) -> None:
        self.count, self.seat = count, seat

    def start(self) -> None:
        """Take the seat's device and, with several ranks, form the default process group."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass
