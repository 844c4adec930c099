"""What the loop asks of a generator. It does not know which one it has."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tandem.rollout import Sample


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


class Generator(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[list[Sample]]:
        """The samples of each request. A stop token or stop text stays in its sample."""

    def publish(self, version: int) -> None:
        """From now on, sample from the trainer's present weights."""


def keyed_seed(*key: int | str) -> int:
    """A seed that depends on the key alone."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) >> 1
