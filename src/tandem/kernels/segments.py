"""The runs of tokens through which recurrent layers carry a state, and the slots that hold those states."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

ZERO_SLOT = 0  # holds the state before the first token, and is never written
SPARE_SLOT = 1  # takes the states that nothing continues from, and is never read
FIRST_SLOT = 2


class Segment(NamedTuple):
    """Consecutive tokens of a pass. Its parent is the segment whose target is its source, if the pass has one."""

    start: int
    stop: int
    source: int = ZERO_SLOT  # the slot of the state before its first token
    target: int = SPARE_SLOT  # the slot for the state after its last


class Level(NamedTuple):
    """Segments that do not depend on each other, the longest first."""

    table: Tensor  # int64 [segments, 4], on the device
    lengths: list[int]


@dataclass(frozen=True, eq=False)
class Segments:
    """All the segments of a pass. Each is in the level after its parent's."""

    levels: list[Level]
    tokens: int
    slots: int  # every source and target is below this
    _taps: dict[int, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, segments: Iterable[Segment], device: torch.device) -> Self:
        """Sort segments into levels. A parent must come before its children."""
        depths: dict[int, int] = {}  # by the slot that a segment writes
        groups: dict[int, list[Segment]] = {}
        for segment in segments:
            depths[segment.target] = depths.get(segment.source, -1) + 1
            groups.setdefault(depths[segment.target], []).append(segment)
        levels = []
        for group in groups.values():
            group.sort(key=lambda segment: segment.start - segment.stop)
            levels.append(Level(torch.tensor(group, device=device), [each.stop - each.start for each in group]))
        slots = 1 + max(max(each.source, each.target) for group in groups.values() for each in group)
        return cls(levels, sum(sum(level.lengths) for level in levels), slots)

    def taps(self, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the table of all segments, the inputs of each token's convolution, and those that each segment leaves.

        They are numbered as rows: first the pass's own tokens, then `width - 1` from each segment's source slot.
        """
        if width not in self._taps:
            table = torch.cat([level.table for level in self.levels])
            rows = torch.arange(self.tokens + len(table) * (width - 1), device=table.device)
            previous = rows - 1
            in_slots = rows[self.tokens + width - 2 :: width - 1].split([len(level.table) for level in self.levels])
            last_rows = table.new_zeros(self.slots) - 1  # of the segments so far, by their targets
            for level, in_slot in zip(self.levels, in_slots, strict=True):
                start, stop, source, target = level.table.unbind(1)
                previous.index_copy_(0, start, last_rows[source].where(last_rows[source] >= 0, in_slot))
                last_rows.index_copy_(0, target, stop - 1)
            columns = [rows[: self.tokens]]
            while len(columns) < width:
                columns.insert(0, previous[columns[0]])
            taps = torch.stack(columns, dim=1)
            self._taps[width] = table, taps, taps[table[:, 1] - 1, 1:]
        return self._taps[width]
