"""Rotary embeddings: the rotation by a kernel, and on a CPU the angles from a table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tandem.errors import Unsupported
from tandem.kernels import Kernels, fuses, stock
from tandem.model.arithmetic import not_intercepted
from tandem.model.deferred import deferred_rotation
from tandem.model.forward_pass import replay_length
from tandem.model.patching import global_used_by, with_globals
from tandem.system.threads import one_thread

ROTATION = "apply_rotary_pos_emb"  # what the attention of nearly every model calls it


class RotaryTable:
    """Looks sines and cosines up by position. Each is computed once, in a block of fixed shape, on one thread."""

    BLOCK = 512

    def __init__(self, module: nn.Module, context: int | None) -> None:
        self.module = module
        self.context = context
        self.tables: dict[str, list[Tensor]] = {}
        self.axes: dict[str, Tensor] = {}  # for positions on several axes, the one that each column follows

    def __call__(self, x: Tensor, position_ids: Tensor, *kind: Any, **named_kind: Any) -> tuple[Tensor, ...]:
        def compute(positions: Tensor) -> Any:
            with one_thread():
                every_axis = positions.expand(*position_ids.shape[:-1], -1)
                return type(self.module).forward(self.module, x, every_axis, *kind, **named_kind)

        name = repr((kind, named_kind))  # some models have a table for each kind of layer
        tables = self.tables.setdefault(name, [])
        needed = replay_length() or int(position_ids.max()) + 1
        while (start := len(tables[0]) if tables else 0) < needed:
            stop = min(start + self.BLOCK, self.context or start + self.BLOCK)
            if stop <= start:
                raise ValueError(f"position {needed - 1} is past the model's context of {self.context}")
            block = compute(torch.arange(start, stop))
            if not isinstance(block, tuple) or block[0].shape[:2] != (1, stop - start):
                raise Unsupported(f"no exact kernel covers its {type(self.module).__name__}")
            tables[:] = [torch.cat([*tables[index : index + 1], part[0]]) for index, part in enumerate(block)]
        if position_ids.ndim == 2:
            return tuple(table[position_ids] for table in tables)
        if name not in self.axes:  # a step along one axis gives a sine to that axis's columns alone
            _, sines = compute(torch.eye(len(position_ids), dtype=torch.int64)[:, None])
            self.axes[name] = sines[0].abs().argmax(0)
        by_column = position_ids[self.axes[name], 0].T
        return tuple(table.gather(0, by_column)[None] for table in tables)


def with_fused_rotation(forward: Any, kernels: Kernels) -> Callable[..., Any] | None:
    """Copy an attention's `forward` so that it calls the kernel. None unless its own rotation gives the same bits."""
    original = global_used_by(forward, ROTATION)
    if original is None or not _pairs_halves(original):
        return None

    @not_intercepted()
    def rotation(*inputs: Any, **options: Any) -> Any:
        if options or not _fits_the_kernel(inputs):
            return original(*inputs, **options)
        query, key, cos, sin = inputs
        if fuses(kernels):
            angles = cos, sin
            return deferred_rotation(query, angles), deferred_rotation(key, angles)
        if any(tensor.dtype != torch.float32 for tensor in inputs):
            return original(*inputs)
        return tuple(kernels.rotate(x.squeeze(0), cos[0], sin[0])[None] for x in (query, key))

    return with_globals(forward, {ROTATION: rotation})


def _pairs_halves(rotation: Any) -> bool:
    query, key, cos, sin = torch.rand(4, 1, 3, 8, generator=torch.Generator().manual_seed(0))
    try:
        results = rotation(query[None], key[None], cos, sin)
        return all(torch.equal(y[0], stock.rotate(x, cos, sin)) for x, y in zip((query, key), results, strict=True))
    except Exception:  # it takes other inputs
        return False


def _fits_the_kernel(inputs: tuple[Any, ...]) -> bool:
    """Not where only a part of each head is rotated."""
    if len(inputs) != 4:
        return False
    query, key, cos, sin = inputs
    same = (1, *query.shape[2:]) == (1, *key.shape[2:]) == cos.shape == sin.shape
    one_row = query.shape[0] == key.shape[0] == 1 and len(query.shape) == 4  # only `shape` leaves a norm deferred
    return same and one_row and not (cos.requires_grad or sin.requires_grad)
