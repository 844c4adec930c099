"""Puts off the norms and the rotation of queries and keys, so that attention can run them as one kernel.

The model's own code still decides what happens to them. If it does anything that the kernel does not, such as scaling
the queries, what was put off is computed there and then, by the separate operations.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tandem.kernels import Heads, Kernels, stock

Angles = tuple[Tensor, Tensor]  # cosines and sines, as [1, rows, size]


class Deferred(Tensor):
    """Stands in for a tensor that has not been computed. It holds no elements, so it cannot give stale ones."""

    heads: Heads  # before the norm, and with a leading axis for the batch
    angles: Angles | None
    compute: Callable[[], Tensor]
    made_from: "Deferred | None"

    def __new__(
        cls, heads: Heads, angles: Angles | None, compute: Callable[[], Tensor], made_from: "Deferred | None" = None
    ) -> "Deferred":
        deferred = Tensor._make_subclass(cls, torch.empty(0, device="cpu"))
        vars(deferred).update(heads=heads, angles=angles, compute=compute, made_from=made_from)
        return deferred

    @functools.cached_property
    def computed(self) -> Tensor:
        """The tensor itself."""
        return self.compute()

    @property
    def is_pending(self) -> bool:
        """Whether `heads` and `angles` still describe it. Once computed, it may have been changed in place."""
        return "computed" not in vars(self) and (self.made_from is None or self.made_from.is_pending)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == Tensor.shape.__get__:  # type: ignore[attr-defined]
            return args[0].heads.x.shape
        if function is Tensor.transpose and args[1:] == (1, 2) and args[0].angles is None:
            norm = args[0]
            heads = norm.heads._replace(x=norm.heads.x.transpose(1, 2))
            return Deferred(heads, None, lambda: norm.computed.transpose(1, 2), norm)
        args, kwargs = tree_map_only(Deferred, computed, (args, kwargs or {}))
        return function(*args, **kwargs)


def computed(x: Tensor) -> Tensor:
    """Return a plain tensor, whether `x` is one or was deferred."""
    return x.computed if isinstance(x, Deferred) else x


def deferred_norm(kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    """`kernels.norm`, put off if it is an RMS norm of each head."""
    x = computed(x)
    if center or bias is not None or x.ndim != 4:
        return kernels.norm(x, weight, bias, eps, center)
    return Deferred(Heads(x, weight, eps), None, lambda: kernels.norm(x, weight, None, eps, False))


def deferred_rotation(x: Tensor, angles: Angles) -> Tensor:
    """Put off the rotation of [1, heads, rows, size] queries or keys."""

    def compute() -> Tensor:
        return stock.rotate(computed(x), *angles)

    if isinstance(x, Deferred) and x.angles is None:
        return Deferred(x.heads, angles, compute, x)
    return Deferred(Heads(computed(x)), angles, compute)


def pending_rotation(query: Tensor, key: Tensor) -> tuple[Heads, Heads, Tensor, Tensor] | None:
    """The inputs of the kernel, without the batch axis. None unless the last thing done to both was one rotation."""
    if not (isinstance(query, Deferred) and isinstance(key, Deferred) and query.is_pending and key.is_pending):
        return None
    if query.angles is None or query.angles is not key.angles:
        return None
    queries, keys = (each.heads._replace(x=each.heads.x.squeeze(0)) for each in (query, key))
    cos, sin = query.angles
    return queries, keys, cos[0], sin[0]
