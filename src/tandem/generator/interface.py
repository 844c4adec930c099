"""What the loop asks of a generator. It does not know which one it has."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tandem.errors import TandemError
from tandem.rollout import Metrics, Sample


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()  # besides the model's stop tokens


@dataclass(frozen=True)
class Request:
    """A group of samples. They depend on these fields and the weights, and on nothing else in the batch."""

    prompt_ids: list[int]
    samples: int
    seed: int
    sampling: Sampling


class ServersLost(TandemError):
    """No server is left to generate. `publish` may bring some back."""


class Generator(Protocol):
    """Its methods are never called at the same time, but for `close`."""

    overlaps: bool  # it has hardware of its own, so `generate` may run on another thread during an update

    def publish(self, version: int) -> Metrics:
        """From now on, sample from the trainer's present weights. It comes before the first `generate`."""

    def generate(self, requests: Sequence[Request]) -> list[list[Sample]]:
        """The samples of each request. A stop token or stop text stays in its sample."""

    def sleep(self) -> None:
        """Give up any memory that the trainer's devices need for the update. `publish` follows."""

    def close(self) -> None:
        """End whatever it started."""


def keyed_seed(*key: int | str) -> int:
    """A seed that depends on the key alone."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) >> 1
