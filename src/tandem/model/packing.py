"""Lays tokens out in one row without padding. A prompt appears once, and its completions branch from it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tandem.kernels import PAGE_SIZE, KeySpans
from tandem.kernels.segments import FIRST_SLOT, SPARE_SLOT, ZERO_SLOT, Segment
from tandem.types import Image, TrainRow, Tree, flatten, select


def pages_for(tokens: int) -> int:
    """Count the pages that hold so many tokens."""
    return -(-tokens // PAGE_SIZE)


@dataclass
class PackedBatch:
    """The tokens of one forward pass."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # where each token's key and value are kept, as spans count rows
    bounds: list[tuple[int, int, int, int]] = field(default_factory=list)  # as in KeySpans
    outputs: list[int] = field(default_factory=list)  # the tokens whose next token is predicted
    pages: list[int] = field(default_factory=list)  # as in KeySpans; none without a paged cache
    copies: dict[int, int] = field(default_factory=dict)  # cache rows, and the rows that they are copied from
    segments: list[Segment] = field(default_factory=list)  # one for each `extend`
    images: list[tuple[Image, ...]] = field(default_factory=list)  # those of each token's sequence

    def __len__(self) -> int:
        return len(self.ids)

    def extend(
        self, ids: Sequence[int], *, own_start: int, done: int = 0, shared: range = range(0),
        source: int = ZERO_SLOT, target: int = SPARE_SLOT, images: tuple[Image, ...] = (),
    ) -> None:  # fmt: skip
        """Add tokens to a branch. It follows the rows `shared`, and has `done` tokens in the rows from `own_start`.

        Recurrent layers carry their state through these tokens, from the slot `source` to the slot `target`.
        """
        if ids:
            self.segments.append(Segment(len(self), len(self) + len(ids), source, target))
        for offset, token in enumerate(ids, done):
            self.ids.append(token)
            self.images.append(images)
            self.positions.append(len(shared) + offset)
            self.rows.append(own_start + offset)
            self.bounds.append((shared.start, shared.stop, own_start, own_start + offset + 1))

    def add_pages(self, numbers: list[int]) -> int:
        """Append cache pages to the page table. Returns the row at which spans find the first of them."""
        self.pages += numbers
        return (len(self.pages) - len(numbers)) * PAGE_SIZE

    def copy_rows(self, source_page: int, target_page: int, count: int) -> None:
        """Have the pass copy the start of one cache page to another, before any token attends to it."""
        for offset in range(count):
            source = source_page * PAGE_SIZE + offset
            self.copies[target_page * PAGE_SIZE + offset] = self.copies.get(source, source)

    def spans(self) -> KeySpans:
        """The keys that each token sees."""
        return KeySpans(torch.tensor(self.bounds), pages=torch.tensor(self.pages) if self.pages else None)


def pack(trees: Iterable[Tree]) -> PackedBatch:
    """Lay the trees out, with an output for each sampled token, in order."""
    packed = PackedBatch()
    for slot, tree in enumerate(trees, FIRST_SLOT):
        trunk = range(len(packed), len(packed) + len(tree[0].prompt))
        packed.extend(tree[0].prompt.ids, own_start=trunk.start, target=slot, images=tree[0].prompt.images)
        for row in tree:
            start = len(packed)
            inputs = row.ids[:-1]  # the last token predicts nothing
            packed.extend(inputs, own_start=start, shared=trunk, source=slot, images=row.whole.images)
            packed.outputs += row.where_sampled([trunk[-1], *range(start, len(packed))])
    return packed


def sampled_ids(trees: Iterable[Tree]) -> Tensor:
    """List the tokens that the outputs of `pack` predict."""
    return torch.tensor([token for row in flatten(trees) for token in row.where_sampled(row.ids)])


def deal(trees: Sequence[Tree], count: int) -> list[list[Tree]]:
    """Cut the rows, in order, into `count` shares of about equally many tokens. Each cut repeats one prompt."""
    costs = {row: len(row.ids) - 1 + len(row.prompt) / len(tree) for tree in trees for row in tree}
    shares, done, total = [set[TrainRow]() for _ in range(count)], 0.0, sum(costs.values())
    for row, cost in costs.items():
        shares[int((done + cost / 2) / total * count)].add(row)
        done += cost
    return [select(trees, share.__contains__) for share in shares]


def micro_batches(trees: Iterable[Tree], budget: int, *, share_prompts: bool = True) -> list[list[Tree]]:
    """Deal trees into batches of at most `budget` tokens; only a single longer row exceeds it."""
    batches: list[list[Tree]] = []
    room: list[int] = []
    for piece, size in (piece for tree in trees for piece in _split(tree, budget, share_prompts)):
        index = next((index for index, free in enumerate(room) if size <= free), len(room))
        if index == len(room):
            batches.append([])
            room.append(budget)
        batches[index].append(piece)
        room[index] -= size
    return batches


def _split(tree: Tree, budget: int, share_prompts: bool) -> Iterator[tuple[Tree, int]]:
    """Cut a tree into pieces that fit the budget, and yield each with its size. Each piece repeats the prompt."""
    piece: Tree = []
    size = len(tree[0].prompt)
    for row in tree:
        if piece and (size + len(row.ids) - 1 > budget or not share_prompts):
            yield piece, size
            piece, size = [], len(row.prompt)
        piece.append(row)
        size += len(row.ids) - 1
    yield piece, size
