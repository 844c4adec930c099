"""Decode steps on the exact CPU kernels, replayed from tapes. Otherwise a quarter of a step would be Python's."""

import math

import torch
from torch import Tensor

from tandem.kernels.cpu.memory import MemoryPool
from tandem.kernels.cpu.simd import HALF
from tandem.kernels.cpu.tape import Tape
from tandem.model.cache import Cache
from tandem.model.fixed_inputs import FixedInputs, length_bucket
from tandem.model.packing import PackedBatch
from tandem.model.policy import Policy

SLOTS = HALF  # the matrix product takes as long for fewer tokens
WORTH_RECORDING = 10  # steps; a recording costs as much as the Python of several
CHUNK = 1 << 25  # bytes; a step's activations are small

Shape = tuple[int, int]  # slots, and a bound on the length of their sequences


class Replays:
    """A tape for each shape of step. A shape's first step runs as usual, to make what lasts; its second is taped."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.obstacle: str | None = None  # once there is one, `decode` must not be called again
        self._pool = MemoryPool(CHUNK)
        self._inputs: dict[Shape, FixedInputs] = {}
        self._tapes: dict[Shape, Tape] = {}

    @torch.inference_mode()
    def decode(self, packed: PackedBatch, cache: Cache, steps_left: int) -> Tensor:
        """The logits of a packed batch in which every token has an output. They last until the next call."""
        slots = math.ceil(len(packed) / SLOTS) * SLOTS
        max_length = length_bucket(max(packed.positions), self.policy.context)
        if max(packed.positions) >= max_length:  # for the model to refuse
            return self.policy.decode(packed, cache)
        self.policy.tokens_processed += len(packed)

        shape = slots, max_length
        is_new = shape not in self._inputs
        if is_new:
            if all(slots > earlier for earlier, _ in self._inputs):  # or each size would keep logits of its own
                self.clear()
            self._inputs[shape] = FixedInputs(self.policy, cache, slots, max_length)
        inputs = self._inputs[shape]
        inputs.load(packed)

        if shape in self._tapes:
            return self._tapes[shape].replay()[: len(packed)]
        with self.policy.rounded.decoding():
            if is_new or steps_left < WORTH_RECORDING:
                return inputs.logits()[: len(packed)]
            tape = self._tapes[shape] = Tape(inputs.logits, self._pool)
        self.obstacle = tape.obstacle
        return tape.result[: len(packed)]

    def clear(self) -> None:
        """Forget the tapes, and free their memory."""
        self._inputs.clear()
        self._tapes.clear()
        self._pool.release()
