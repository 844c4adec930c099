"""The matrix product. An output is the sum, in order, of chains of CHAIN terms, whatever the shapes and threads.

Weights are read where they lie. There is no packed copy to pay memory for, or to go stale after an update.
"""

import torch
from torch import Tensor

from tandem.kernels.cpu.launch import Floats, Kernel, ceil_div, compiled, empty, inlined, share, workspace
from tandem.kernels.cpu.simd import LANES, Pointer
from tandem.kernels.cpu.tile import ADD, OVERWRITE, TILE_ROWS, WIDE, narrow_tile, wide_tile
from tandem.kernels.cpu.vectors import clear, copy, transpose

CHAIN = 256  # part of the result's definition; one long chain would round away the small terms of a long sum

# These only set the speed.
BLOCK_COLUMNS = 288  # of b, packed to stay in the second-level cache
STRIP_ROWS = 48  # of a, packed where it is stored by columns
SLAB = 1 << 17  # floats of the transposed result that a worker holds
B_SPACE, A_SPACE, EDGE_SPACE = BLOCK_COLUMNS * CHAIN, STRIP_ROWS * CHAIN, TILE_ROWS * WIDE
SPACE = B_SPACE + A_SPACE + EDGE_SPACE + SLAB

Matrix = tuple[Pointer, int, int]  # the first element, the row stride and the column stride; one stride is 1


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None, add: bool = False) -> Tensor:
    """`a @ b` for matrices stored by rows or by columns; it can be written or added to a contiguous `out`."""
    (rows, depth), columns = a.shape, b.shape[1]
    c = empty(rows, columns) if out is None else out
    if b.shape[0] != depth or c.shape != (rows, columns) or not c.is_contiguous():
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)} into {tuple(c.shape)}")
    if depth == 0 or c.numel() == 0:
        return c if add else c.zero_()
    a, b = (matrix if 1 in matrix.stride() else matrix.contiguous() for matrix in (a, b))
    operands = (a, *a.stride(), b, *b.stride(), c, rows, columns, depth, workspace(SPACE))
    if not add and rows <= BLOCK_COLUMNS and b.stride(0) == 1:
        _multiply_few_rows(*operands)
    else:
        _multiply(*operands, add)
    return c


def column_sums(matrix: Tensor) -> Tensor:
    return matmul(torch.ones(1, len(matrix)), matrix)[0]


@Kernel
def _multiply(
    worker: int, workers: int,
    a: Floats, a_row: int, a_column: int, b: Floats, b_row: int, b_column: int, c: Floats,
    rows: int, columns: int, depth: int, space: Floats, add: int,
) -> None:  # fmt: skip
    # Workers that share columns each pack them, so split by columns as far as that comes out even.
    panels, across = ceil_div(columns, WIDE), workers
    while workers % across or (panels % across and panels < 8 * across):
        across -= 1
    left, right = share(columns, WIDE, worker % across, across)
    top, bottom = share(rows, STRIP_ROWS, worker // across, workers // across)
    blocks = ceil_div(right - left, BLOCK_COLUMNS)
    for block in range(blocks):
        start, stop = share(right - left, WIDE, block, blocks)
        _multiply_block(
            (a + top * a_row, a_row, a_column), (b + (left + start) * b_column, b_row, b_column),
            c + top * columns + left + start, columns,
            bottom - top, stop - start, stop - start, depth, space + worker * SPACE, add,
        )  # fmt: skip


@Kernel
def _multiply_few_rows(
    worker: int, workers: int,
    a: Floats, a_row: int, a_column: int, b: Floats, b_row: int, b_column: int, c: Floats,
    rows: int, columns: int, depth: int, space: Floats,
) -> None:  # fmt: skip
    """Decoding: compute the transposed product, which packs the few activations and streams the weights."""
    space = space + worker * SPACE
    slab = space + (SPACE - SLAB)
    padded = ceil_div(rows, LANES) * LANES
    slab_rows = SLAB // padded // STRIP_ROWS * STRIP_ROWS
    first, stop = share(columns, TILE_ROWS, worker, workers)
    for start in range(first, stop, slab_rows):
        count = min(slab_rows, stop - start)
        _multiply_block(
            (b + start * b_column, b_column, b_row), (a, a_column, a_row), slab, padded,
            count, rows, padded, depth, space, 0,
        )  # fmt: skip
        transpose(slab, padded, c + start, columns, count, rows)


@compiled
def _multiply_block(
    a: Matrix, b: Matrix, c: Pointer, c_row: int,
    rows: int, columns: int, writable_columns: int, depth: int, space: Pointer, add: int,
) -> None:  # fmt: skip
    """One worker's product with at most BLOCK_COLUMNS columns."""
    (a_first, a_row, a_column), (b_first, b_row, b_column) = a, b
    packed_b, packed_a, edge = space, space + B_SPACE, space + (B_SPACE + A_SPACE)
    reach = BLOCK_COLUMNS // (ceil_div(columns, WIDE) * WIDE) * CHAIN if a_column == 1 else CHAIN
    for front in range(0, depth, reach):
        span = min(reach, depth - front)
        _pack(b_first + front * b_row, b_row, b_column, packed_b, span, columns)
        for top in range(0, rows, TILE_ROWS):
            source = a_first + top * a_row + front * a_column
            if a_column != 1 and top % STRIP_ROWS == 0:
                copy(source, a_column, packed_a, STRIP_ROWS, span, min(STRIP_ROWS, rows - top))
            for k in range(0, span, CHAIN):
                strip = (source + k, a_row, 1) if a_column == 1 else (packed_a + top % STRIP_ROWS, 1, STRIP_ROWS)
                mode = ADD if add or front + k > 0 else OVERWRITE
                for left in range(0, columns, WIDE):
                    # Fetch the next rows of a meanwhile: straight through if they are whole, else one for each tile.
                    ahead = k * TILE_ROWS if span == a_row else k + left // WIDE * a_row
                    _multiply_tile(
                        strip, packed_b + left * span + k * WIDE, c + top * c_row + left, c_row,
                        min(TILE_ROWS, rows - top), min(WIDE, writable_columns - left), min(CHAIN, span - k),
                        mode, source + TILE_ROWS * a_row + ahead, edge,
                    )  # fmt: skip


@inlined
def _multiply_tile(
    a: Matrix, panel: Pointer, c: Pointer, c_row: int,
    rows: int, columns: int, depth: int, mode: int, upcoming: Pointer, edge: Pointer,
) -> None:  # fmt: skip
    first, a_row, a_step = a
    ragged = columns % LANES != 0  # then whole vectors would overrun c, so go through `edge`
    target, target_row = (edge, WIDE) if ragged else (c, c_row)
    if ragged and mode == ADD:
        copy(c, c_row, edge, WIDE, rows, columns)
    if columns > LANES:
        wide_tile(first, a_row, a_step, panel, WIDE, target, target_row, rows, depth, mode, upcoming)
    else:
        narrow_tile(first, a_row, a_step, panel, WIDE, target, target_row, rows, depth, mode, upcoming)
    if ragged:
        copy(edge, WIDE, c, c_row, rows, columns)


@compiled
def _pack(b: Pointer, b_row: int, b_column: int, packed: Pointer, depth: int, columns: int) -> None:
    """Lay b out as panels of [depth, WIDE], padded with zeros."""
    if columns % WIDE:
        clear(packed + columns // WIDE * WIDE * depth, depth * WIDE)
    if b_column != 1:
        for left in range(0, columns, WIDE):
            transpose(b + left * b_column, b_column, packed + left * depth, WIDE, min(WIDE, columns - left), depth)
        return
    for k in range(0, depth, 4):  # a few rows at a time, so that memory is read in order
        for left in range(0, columns, WIDE):
            target = packed + left * depth + k * WIDE
            copy(b + k * b_row + left, b_row, target, WIDE, min(4, depth - k), min(WIDE, columns - left))
