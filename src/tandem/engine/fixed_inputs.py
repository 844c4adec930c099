"""The inputs of a decode step that is recorded once and replayed. Their shapes and addresses never change."""

import torch
from torch import Tensor

from tandem.engine.pages import pages_for
from tandem.kernels import PAGE_SIZE, KeySpans
from tandem.model.attention import KVCache
from tandem.model.packing import PackedBatch
from tandem.model.policy import Policy

SHORTEST_REACH = 1024


def reach_above(position: int, context: int | None) -> int:
    """A bound on the length of sequences that changes seldom as they grow, because each needs its own recording."""
    return min(max(SHORTEST_REACH, 1 << position.bit_length()), context or 2**62)


class FixedInputs:
    """One token for each of `size` slots, in sequences of at most `reach` tokens. A slot may be idle."""

    def __init__(self, policy: Policy, cache: KVCache, size: int, reach: int) -> None:
        self.policy = policy
        self.cache = cache
        self.reach = reach
        # A slot's prompt and its own tokens may both have a part of one page. The last entry is for idle slots.
        self.pages = torch.full((size * (pages_for(reach) + 1) + 1,), cache.rows // PAGE_SIZE, device=policy.device)
        spare = (len(self.pages) - 1) * PAGE_SIZE
        self.idle = torch.tensor([0, cache.rows - 1, 0, 0, spare, spare + 1])
        self.places = self.idle.repeat(size, 1).to(policy.device)  # a position, a cache row and four bounds
        self.ids = torch.zeros(size, dtype=torch.int64, device=policy.device)

    def load(self, packed: PackedBatch) -> None:
        """Put a packed batch's tokens into the first slots, and take its page table."""
        self.ids[: len(packed)].copy_(torch.tensor(packed.ids))
        self.pages[: len(packed.pages)].copy_(torch.tensor(packed.pages))

    def plan(self, packed: PackedBatch, steps: list[int]) -> Tensor:
        """The `places` of the coming passes, as [passes, slots, 6]. Each token's sequence runs for its `steps`."""
        tokens = zip(packed.positions, packed.rows, packed.bounds, strict=True)
        first = torch.tensor([(position, row, *bounds) for position, row, bounds in tokens])
        ahead = torch.arange(max(steps))[:, None, None]
        running = ahead < torch.tensor(steps)[:, None]
        grown = first + (ahead * running) * torch.tensor([1, 1, 0, 0, 0, 1])
        grown[..., 1] = packed.spans().cache_rows(grown[..., 1])
        places = self.idle.repeat(len(ahead), len(self.ids), 1)
        places[:, : len(packed)] = grown.where(running, self.idle)
        return places

    def logits(self) -> Tensor:
        """Run the model on what the slots hold."""
        spans = KeySpans(self.places[:, 2:], resident=True, reach=self.reach, pages=self.pages)
        return self.policy.decode_resident(self.ids, self.places[:, 0], self.places[:, 1], spans, self.cache)
