"""The inputs of a decode step that is recorded once and replayed. Their shapes and addresses never change."""

import torch
from torch import Tensor

from tandem.kernels import PAGE_SIZE, KeySpans
from tandem.kernels.graphs import upload
from tandem.kernels.segments import SPARE_SLOT, ZERO_SLOT, Level, Segments
from tandem.model.cache import Cache
from tandem.model.forward_pass import ForwardPass
from tandem.model.packing import PackedBatch, pages_for
from tandem.model.policy import Policy

SHORTEST_BUCKET = 1024
# The columns of `places`.
POSITION, CACHE_ROW, SHARED_START, SHARED_STOP, OWN_START, OWN_STOP, SOURCE, TARGET = range(8)


def length_bucket(position: int, context: int | None) -> int:
    """Round a sequence's length up to one of a few bounds, because each bound needs its own recording."""
    return min(max(SHORTEST_BUCKET, 1 << position.bit_length()), context or 2**62)


class FixedInputs:
    """One token for each of `size` slots, in sequences of at most `max_length` tokens. A slot may be idle."""

    def __init__(self, policy: Policy, cache: Cache, size: int, max_length: int) -> None:
        self.policy = policy
        self.cache = cache
        self.max_length = max_length
        # A slot's prompt and its own tokens may both have a part of one page. The last entry is for idle slots.
        entries = size * (pages_for(max_length) + 1) + 1
        self.pages = torch.full((entries,), cache.rows // PAGE_SIZE, device=policy.device)
        spare = (entries - 1) * PAGE_SIZE
        self.idle = torch.tensor([0, cache.rows - 1, 0, 0, spare, spare + 1, ZERO_SLOT, SPARE_SLOT])
        self.places = self.idle.repeat(size, 1).to(policy.device)
        self.ids = torch.zeros(size, dtype=torch.int64, device=policy.device)

    def load(self, packed: PackedBatch, steps: list[int] | None = None, done: int = 0) -> Tensor:
        """Put a packed batch into the first slots. Each token's sequence is to run for its `steps`, or for one.

        Those follow `done` steps that have already run from this batch, whose last tokens the caller puts in `ids`.
        Returns the `places` of all those steps, as [steps, slots, columns]. The first are in place.
        """
        device = self.policy.device
        self.ids[: len(packed)].copy_(upload(torch.tensor(packed.ids), device))
        self.pages[: len(packed.pages)].copy_(upload(torch.tensor(packed.pages), device))
        places = upload(self._places(packed, steps or [1] * len(packed), done), device)
        self.places.copy_(places[0])
        return places

    def logits(self) -> Tensor:
        """Run the model on what the slots hold."""
        bounds = self.places[:, SHARED_START : OWN_STOP + 1]
        spans = KeySpans(bounds, resident=True, max_length=self.max_length, pages=self.pages)
        segments = self._segments() if self.policy.is_recurrent else None
        forward = ForwardPass(self.policy.backend.kernels, spans, self.places[:, CACHE_ROW], self.cache, segments)
        return self.policy.decode_resident(self.ids, self.places[:, POSITION], forward)

    def _segments(self) -> Segments:
        size = len(self.ids)
        starts = torch.arange(size, device=self.ids.device)[:, None]
        table = torch.cat([starts, starts + 1, self.places[:, SOURCE:]], dim=1)
        return Segments([Level(table, [1] * size)], size, self.cache.slots)

    def _places(self, packed: PackedBatch, steps: list[int], done: int) -> Tensor:
        states = [(source, target) for start, stop, source, target in packed.segments for _ in range(start, stop)]
        tokens = zip(self.policy.rotary_positions(packed), packed.rows, packed.bounds, states, strict=True)
        first = torch.tensor([(position, row, *bounds, *slots) for position, row, bounds, slots in tokens])
        ahead = torch.arange(max(steps))[:, None, None]
        running = ahead < torch.tensor(steps)[:, None]
        grown = first.repeat(len(ahead), 1, 1)
        grown[..., [POSITION, CACHE_ROW, OWN_STOP]] += (done + ahead) * running
        grown[..., CACHE_ROW] = packed.spans().cache_rows(grown[..., CACHE_ROW])
        grown[0 if done else 1 :, :, SOURCE] = first[:, TARGET]
        places = self.idle.repeat(len(ahead), len(self.ids), 1)
        places[:, : len(packed)] = grown.where(running, self.idle)
        return places
