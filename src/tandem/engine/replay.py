"""Decode steps on the exact CPU kernels, replayed from tapes. Otherwise a quarter of a step would be Python's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.kernels import KeySpans
from tandem.kernels.cpu.memory import Pool
from tandem.kernels.cpu.simd import HALF
from tandem.kernels.cpu.tape import Tape
from tandem.model.attention import KVCache
from tandem.model.packing import Layout
from tandem.model.policy import Policy

SHORTEST_REACH = 1024
WORTH_RECORDING = 10  # steps; a recording costs as much as the Python of several
CHUNK = 1 << 25  # bytes; a step's activations are small


@dataclass
class Shape:
    """The inputs of every step with so many slots, and sequences up to so long."""

    tokens: Tensor  # [3, slots]: ids, positions and cache rows
    bounds: Tensor
    tape: Tape | None = None


class Replays:
    """A shape's first step runs as usual, and makes whatever lasts. Its second is recorded."""

    def __init__(self, policy: Policy, cache: KVCache) -> None:
        self.policy, self.cache = policy, cache
        self.obstacle: str | None = None  # once there is one, `decode` must not be called again
        self._pool, self._shapes = Pool(CHUNK), dict[tuple[int, int], Shape]()

    @torch.inference_mode()
    def decode(self, layout: Layout, steps_left: int) -> Tensor:
        """For a layout in which every token has an output. The logits last until the next call."""
        slots = math.ceil(len(layout) / HALF) * HALF  # the matrix product takes as long for fewer
        reach = min(max(SHORTEST_REACH, 1 << max(layout.positions).bit_length()), self.policy.context or 2**62)
        if max(layout.positions) >= reach:  # for the model to refuse
            return self.policy.decode(layout, self.cache)
        idle, spare = slots - len(layout), self.cache.rows - 1
        tokens = torch.tensor([layout.ids + [0] * idle, layout.positions + [0] * idle, layout.rows + [spare] * idle])
        bounds = torch.tensor(layout.bounds + [(0, 0, spare, spare + 1)] * idle)
        self.policy.tokens_processed += len(layout)

        if (shape := self._shapes.get((slots, reach))) is None:
            if all(slots > earlier for earlier, _ in self._shapes):  # or each size would keep logits of its own
                self.clear()
            shape = self._shapes[slots, reach] = Shape(tokens, bounds)
            return self._run(shape, reach)[: len(layout)]
        shape.tokens.copy_(tokens)
        shape.bounds.copy_(bounds)
        if shape.tape:
            return shape.tape.replay()[: len(layout)]
        if steps_left < WORTH_RECORDING:
            return self._run(shape, reach)[: len(layout)]
        shape.tape = Tape(lambda: self._run(shape, reach), self._pool)
        self.obstacle = shape.tape.obstacle
        return shape.tape.result[: len(layout)]

    def clear(self) -> None:
        self._shapes.clear()
        self._pool.release()

    def _run(self, shape: Shape, reach: int) -> Tensor:
        ids, positions, rows = shape.tokens
        spans = KeySpans(shape.bounds, resident=True, reach=reach)
        return self.policy.decode_resident(ids, positions, rows, spans, self.cache)
