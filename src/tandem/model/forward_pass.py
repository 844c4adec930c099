"""The forward pass that is running, for the layers that mix tokens: they get only their own inputs from the model."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor

from tandem.kernels import Kernels, KeySpans
from tandem.kernels.segments import Segments
from tandem.model.cache import Cache, Layer


@dataclass
class ForwardPass:
    """Which tokens of a packed batch follow which, and where their results are cached."""

    kernels: Kernels
    spans: KeySpans
    rows: Tensor
    cache: Cache | None
    segments: Segments | None = None  # for a model with recurrent layers
    all_rows: Callable[[Tensor], Tensor] | None = None  # where other ranks have the other tokens' keys and values
    copies: Tensor | None = None  # [2, count]: cache rows, and the rows that they are copied from
    ahead: dict[str, Tensor] = field(default_factory=dict)  # as in `ImageInputs`
    calls: Counter[int | None] = field(default_factory=Counter)  # by the layer's index

    def layer(self, index: int | None) -> Layer:
        """Count a call by the layer with this index, and name its part of the cache."""
        self.calls[index] += 1
        return index, self.calls[index] - 1


current_pass: ContextVar[ForwardPass | None] = ContextVar("forward_pass", default=None)


@contextmanager
def running(forward: ForwardPass | None) -> Iterator[None]:
    """Make this the current pass, within the block."""
    token = current_pass.set(forward)
    try:
        yield
    finally:
        current_pass.reset(token)


def replay_length() -> int:
    """Return an upper bound on the sequences' length if the pass is recorded for replay, and otherwise 0."""
    return forward.spans.max_length if (forward := current_pass.get()) else 0
