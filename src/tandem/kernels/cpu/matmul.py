"""The matrix product. An output is the sum, in order, of chains of CHAIN terms, whatever the shapes and threads.

It reads the weights in place. So no packed copy takes memory, and nothing is repacked after an update. Weights that
are stored in fewer bits are widened a block at a time, and give the bits of their float32 values. In bfloat16,
the second matrix is rounded in the same blocks, and the first one beforehand.
"""

from typing import Any

import torch
from torch import Tensor

from tandem.kernels.compact import Stored, stored
from tandem.kernels.cpu.bfloat16 import Source, emit_pair_fma, read_block, terms_in
from tandem.kernels.cpu.launch import (
    Floats,
    Kernel,
    Switch,
    Thread,
    Weights,
    ceil_div,
    compiled,
    inlined,
    next_task,
    share,
    split_range,
)
from tandem.kernels.cpu.memory import FLOAT, empty, workspace
from tandem.kernels.cpu.simd import HALF, HALF_VECTOR, LANES, Pointer, copy_half, emit_fma, load, prefetch, store
from tandem.kernels.cpu.tile import ADD, OVERWRITE, TILE_ROWS, WIDE, WIDE_VECTORS, define_tile
from tandem.kernels.cpu.vectors import clear, copy, transpose
from tandem.kernels.cpu.widening import BFLOAT16, FLOAT32, describe, stride_bytes
from tandem.system.processor import is_faster_in_bfloat16

CHAIN = 256  # part of the result's definition; one long chain would round away the small terms of a long sum
USES_PAIRS = is_faster_in_bfloat16()
READY = -1  # the kind of a matrix that is stored in the form in which it is multiplied

# These only set the speed.
BLOCK = 288 * CHAIN  # floats of b, packed to stay in the second-level cache
STRIP_ROWS = 48  # of a. A task is one strip times one block.
DEPTH_BY_ROWS, DEPTH_BY_COLUMNS = 3 * CHAIN, 2 * CHAIN  # of a block, by how a is stored
FEW_ROWS = 288
STRIP_TILE = HALF * DEPTH_BY_COLUMNS + LANES  # a little more, so that the tiles fall in different cache sets
STRIP_SPACE = STRIP_ROWS // TILE_ROWS * STRIP_TILE
EDGE_SPACE = TILE_ROWS * WIDE
SPACE = BLOCK + STRIP_SPACE + EDGE_SPACE + BLOCK  # the last is for a block of b that has to be widened
WIDENED_TILE = TILE_ROWS * CHAIN

Matrix = tuple[Pointer, int, int]  # the first element, the row stride and the column stride; one stride is 1
Panels = tuple[Pointer, int]  # as `_pack` lays them out, and the depth of each


def matmul(
    a: Tensor, b: Stored, *, out: Tensor | None = None, add: bool = False, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Compute `a @ b` for matrices stored by rows or by columns. It can be written or added to a contiguous `out`.

    Both are rounded to `dtype` first. The result is float32.
    """
    (rows, depth) = a.shape
    columns = b.shape[1]
    c = empty(rows, columns) if out is None else out
    if b.shape[0] != depth or c.shape != (rows, columns) or not c.is_contiguous():
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)} into {tuple(c.shape)}")
    if depth == 0 or c.numel() == 0:
        return c if add else c.zero_()
    rounds = dtype == torch.bfloat16
    pairs = rounds and USES_PAIRS
    a = a if 1 in a.stride() else a.contiguous()
    a = _rounded(a, pairs) if rounds else a
    terms = a.shape[1]
    memory, kind, b_row, b_column = describe(stored(b))
    if kind == FLOAT32 and not rounds:
        kind = READY
    elif pairs and kind == BFLOAT16 and b_row == 1 and depth % 2 == b_column % 2 == 0:
        kind, b_column = READY, b_column // 2
    operands = (a, *a.stride(), memory, kind, b_row, b_column, rounds, pairs, c, rows, columns, depth)
    if not add and rows <= FEW_ROWS and b_row == 1:
        size = ceil_div(rows, WIDE) * WIDE * (terms + STRIP_ROWS) + WIDENED_TILE
        _multiply_few_rows(*operands, workspace(size), size)
        return c
    space = workspace(SPACE)
    slab = DEPTH_BY_ROWS if a.stride(1) == 1 else DEPTH_BY_COLUMNS
    for front in range(0, terms, slab):
        _multiply(*operands, front, min(slab, terms - front), space, add or front > 0)
    return c


def _rounded(a: Tensor, pairs: bool) -> Tensor:
    """Round the first matrix of a product to bfloat16. Returns [rows, terms], stored in the same order."""
    a, kind, a_row, a_column = describe(a)
    rows, depth = a.shape
    terms = terms_in(depth, pairs or None)
    result = empty(rows, terms) if a_column == 1 else empty(terms, rows).T
    _round(a, kind, a_row, a_column, rows, depth, pairs, result)
    return result


def column_sums(matrix: Tensor) -> Tensor:
    """Add up each column, in an order that does not depend on threads."""
    return matmul(torch.ones(1, len(matrix)), matrix)[0]


@Kernel
def _round(
    thread: Thread,
    a: Weights,
    kind: int,
    a_row: int,
    a_column: int,
    rows: int,
    depth: int,
    pairs: Switch,
    result: Floats,
) -> None:
    transposed = a, kind, a_column, a_row, depth, rows, 1
    terms = terms_in(depth, pairs)
    start, stop = share(rows if a_column == 1 else terms, 1, thread)
    if a_column == 1:
        read_block(transposed, pairs, 0, terms, start, stop - start, result + start * terms)
    else:
        read_block(transposed, pairs, start, stop - start, 0, rows, result + start * rows)


@Kernel
def _multiply(
    thread: Thread, a: Floats, a_row: int, a_column: int, b: Weights, kind: int, b_row: int, b_column: int,
    rounds: int, pairs: Switch, c: Floats, rows: int, columns: int, whole_depth: int,
    front: int, depth: int, space: Floats, add: int,
) -> None:  # fmt: skip
    """The terms from `front` to `front + depth`."""
    source = b, kind, b_row, b_column, whole_depth, columns, rounds
    a = a + front * a_column
    block = space + thread[0] * SPACE
    strip = block + BLOCK
    edge = block + (BLOCK + STRIP_SPACE)
    widened = edge + EDGE_SPACE
    strips = ceil_div(rows, STRIP_ROWS)
    blocks = ceil_div(columns, BLOCK // depth // WIDE * WIDE)
    packed = -1
    while True:
        task = next_task(blocks * strips, thread)
        if task < 0:
            return
        top = task % strips * STRIP_ROWS
        (left, right) = split_range(columns, WIDE, task // strips, blocks)
        if packed != left:
            if kind == READY:
                part = b + (front * b_row + left * b_column), b_row, b_column
            else:
                part = read_block(source, pairs, front, depth, left, right - left, widened)
            _pack(part[0], part[1], part[2], block, depth, right - left)
            packed = left
        _multiply_strip(
            (a + top * a_row, a_row, a_column), (block, depth), c + top * columns + left, columns,
            min(STRIP_ROWS, rows - top), right - left, depth, pairs, add, strip, edge, (edge, 0),
        )  # fmt: skip


@Kernel
def _multiply_few_rows(
    thread: Thread, a: Floats, a_row: int, a_column: int, b: Weights, kind: int, b_row: int, b_column: int,
    rounds: int, pairs: Switch, c: Floats, rows: int, columns: int, whole_depth: int, space: Floats, size: int,
) -> None:  # fmt: skip
    """Decoding: compute the transposed product, which packs the few activations and streams the weights."""
    source = b, kind, b_row, b_column, whole_depth, columns, rounds
    depth = terms_in(whole_depth, pairs)
    whole = (rows - 1) // WIDE * WIDE
    padded = whole + _tile_columns(rows - whole)
    widened = space + thread[0] * size
    packed = widened + WIDENED_TILE
    result = packed + (whole + WIDE) * depth
    slab = BLOCK // CHAIN // (whole + WIDE) * CHAIN
    _pack(a, a_column, a_row, packed, depth, rows)
    while True:
        task = next_task(ceil_div(columns, STRIP_ROWS), thread)
        if task < 0:
            return
        left = task * STRIP_ROWS
        count = min(STRIP_ROWS, columns - task * STRIP_ROWS)
        for front in range(0, depth, slab):
            terms = min(slab, depth - front)
            if kind == READY:
                _multiply_strip(
                    (b + left * b_column + front, b_column, 1), (packed + front * WIDE, depth), result, padded,
                    count, padded, terms, pairs, front, result, result, (result, 0),
                )  # fmt: skip
            else:
                _multiply_widened(source, pairs, (packed, depth), result, left, count, padded, front, terms, widened)
        transpose(result, padded, c + left, columns, count, rows)


@compiled
def _multiply_widened(
    a: Source, pairs: Switch, b: Panels, c: Pointer,
    first: int, rows: int, columns: int, front: int, depth: int, widened: Pointer,
) -> None:  # fmt: skip
    """A strip of `rows` lines from `first`. It is widened a chain of a tile at a time, to stay in the first cache."""
    distance = stride_bytes(a[1], a[3])
    pace = ceil_div(TILE_ROWS * distance, b[1])
    for top in range(0, rows, TILE_ROWS):
        height = min(TILE_ROWS, rows - top)
        following = (first + top + TILE_ROWS) * distance
        for k in range(front, front + depth, CHAIN):
            terms = min(CHAIN, front + depth - k)
            read_block(a, pairs, k, terms, first + top, height, widened)
            _multiply_strip(
                (widened, terms, 1), (b[0] + k * WIDE, b[1]), c + top * columns, columns,
                height, columns, terms, pairs, k, c, c, (a[0] + (following + k * pace) // FLOAT, pace),
            )  # fmt: skip


@compiled
def _multiply_strip(
    a: Matrix, b: Panels, c: Pointer, c_row: int, rows: int, columns: int, depth: int, pairs: Switch,
    add: int, strip: Pointer, edge: Pointer, source: tuple[Pointer, int],
) -> None:  # fmt: skip
    """`strip` is written only if a is stored by columns, and `edge` only if the columns do not fill their tiles.

    If a was widened, `source` is what will be widened next, and its bytes for each term.
    """
    first, a_row, a_column = a
    panels = ceil_div(columns, WIDE)
    if a_column != 1:
        _pack_strip(first, a_column, strip, rows, depth)
    for top in range(0, rows, TILE_ROWS):
        following = first + (top + TILE_ROWS) * a_row
        for k in range(0, depth, CHAIN):
            terms = min(CHAIN, depth - k)
            mode = ADD if add or k else OVERWRITE
            for panel in range(panels):
                # Each tile fetches some of the part of a that comes next.
                tile = first + top * a_row + k, a_row, 1
                if a_column != 1:
                    number = top // TILE_ROWS
                    tile = strip + number * STRIP_TILE + k * HALF, 1, HALF
                    upcoming = first + STRIP_ROWS + (k + number % 2) * a_column + number // 2 * LANES
                    pace = 0 if panel else a_column * FLOAT
                elif source[1]:
                    upcoming = source[0] + panel * terms // panels * source[1] // FLOAT
                    pace = ceil_div(source[1], panels)
                elif depth == a_row:
                    upcoming = following + (k + panel * terms // panels) * TILE_ROWS
                    pace = ceil_div(TILE_ROWS * FLOAT, panels)
                else:
                    upcoming = following + panel % TILE_ROWS * a_row + k
                    pace = FLOAT
                operands = (
                    tile, b[0] + (panel * b[1] + k) * WIDE, c + top * c_row + panel * WIDE, c_row,
                    min(TILE_ROWS, rows - top), min(WIDE, columns - panel * WIDE), terms, mode, upcoming, pace, edge,
                )  # fmt: skip
                if pairs is None:
                    _multiply_floats(*operands)
                else:
                    _multiply_pairs(*operands)


@inlined
def _tile_columns(columns: int) -> int:
    """Of the narrowest tile that has so many."""
    return HALF if columns <= HALF else LANES if columns <= LANES else WIDE


def _define_product(fma: Any) -> Any:
    """Make the function that computes one tile of c with this instruction, in the narrowest tile that will do."""
    half_tile = define_tile(1, HALF_VECTOR, fma)
    narrow_tile = define_tile(1, fma=fma)
    wide_tile = define_tile(WIDE_VECTORS, fma=fma)

    def multiply_tile(
        a: Matrix, panel: Pointer, c: Pointer, c_row: int,
        rows: int, columns: int, depth: int, mode: int, upcoming: Pointer, pace: int, edge: Pointer,
    ) -> None:  # fmt: skip
        width = _tile_columns(columns) if a[2] == 1 else WIDE
        ragged = columns < width  # then whole vectors would overrun c, so go through `edge`
        target, target_row = (edge, WIDE) if ragged else (c, c_row)
        if ragged and mode == ADD:
            copy(c, c_row, edge, WIDE, rows, columns)
        if a[2] != 1:  # the steps are constants, or the loop would run out of registers
            wide_tile(a[0], 1, HALF, panel, WIDE, target, target_row, rows, depth, mode, upcoming, pace)
        elif width == WIDE:
            wide_tile(a[0], a[1], 1, panel, WIDE, target, target_row, rows, depth, mode, upcoming, pace)
        elif width == LANES:
            narrow_tile(a[0], a[1], 1, panel, WIDE, target, target_row, rows, depth, mode, upcoming, pace)
        else:
            half_tile(a[0], a[1], 1, panel, WIDE, target, target_row, rows, depth, mode, upcoming, pace)
        if ragged:
            copy(edge, WIDE, c, c_row, rows, columns)

    multiply_tile.__qualname__ += fma.__name__  # Numba names compiled code by it
    return inlined(multiply_tile)


_multiply_floats = _define_product(emit_fma)
_multiply_pairs = _define_product(emit_pair_fma)


@compiled
def _pack(b: Pointer, b_row: int, b_column: int, packed: Pointer, depth: int, columns: int) -> None:
    """Lay b out as panels of [depth, WIDE], padded with zeros."""
    if columns % WIDE:
        clear(packed + columns // WIDE * WIDE * depth, depth * WIDE)
    if b_column != 1:
        for left in range(0, columns, WIDE):
            transpose(b + left * b_column, b_column, packed + left * depth, WIDE, min(WIDE, columns - left), depth)
        return
    whole = columns // WIDE * WIDE
    for k in range(depth):
        for left in range(0, whole, LANES):
            prefetch(b + (k + 8) * b_row + left)
            store(packed + left // WIDE * WIDE * depth + k * WIDE + left % WIDE, load(b + k * b_row + left))
    copy(b + whole, b_row, packed + whole * depth, WIDE, depth if columns > whole else 0, columns - whole)


@compiled
def _pack_strip(a: Pointer, a_column: int, strip: Pointer, rows: int, depth: int) -> None:
    """Lay a, which is stored by columns, out as [depth, HALF] for each tile."""
    # A whole strip is read by vectors, which overrun it a little. So not in its last column, where a may end.
    by_vectors = depth - 1 if rows == STRIP_ROWS and a_column >= HALF else 0
    for k in range(by_vectors):
        for tile in range(STRIP_ROWS // TILE_ROWS):
            copy_half(a + k * a_column + tile * TILE_ROWS, strip + tile * STRIP_TILE + k * HALF)
    for k in range(by_vectors, depth):
        for row in range(rows):
            strip[row // TILE_ROWS * STRIP_TILE + k * HALF + row % TILE_ROWS] = a[k * a_column + row]
