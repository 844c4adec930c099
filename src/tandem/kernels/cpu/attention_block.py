"""The steps of attention on one block: LANES queries that share a key head, one in each lane.

A query's sums run over its keys in order, and a key that it cannot see adds an exact zero. So its bits do not depend
on which queries share its block, nor on where its keys are stored.
"""

import math

from tandem.kernels.cpu.launch import compiled, inlined
from tandem.kernels.cpu.memory import FLOAT
from tandem.kernels.cpu.simd import LANES, Pointer, Vec, load, maximum, splat, store, where_less
from tandem.kernels.cpu.tile import CONTINUE, OVERWRITE, TILE_ROWS, WIDE, narrow_tile, wide_tile
from tandem.kernels.cpu.vectors import clear, copy, exp, tanh
from tandem.kernels.interface import PAGE_SIZE

# A run is a stretch of key rows. Its head holds its start and stop, and those of the lanes that see any of it.
# Two vectors follow, with each lane's own start and stop within it.
RUN_HEAD = 4
RUN_SIZE = 3 * LANES
RUNS_SPACE = 2 * LANES * RUN_SIZE
MAX_KEY_ROWS = 2**24  # row numbers are held as floats, to be compared in vectors
KEYS_AT_ONCE = 64  # stay in the first-level cache while every tile of the head passes over them
PACE = TILE_ROWS * FLOAT  # a tile fetches as much as it reads

Runs = tuple[Pointer, int, int]  # the first run, their number, and the floats from one to the next
HeadRows = tuple[Pointer, int, int]  # keys or values of one head: the first element, the row stride and the row size


@compiled
def find_runs(bounds: Pointer, first_lane: int, lanes: int, group: int, space: Pointer) -> Runs:
    """Merge the spans of neighbouring lanes where they touch. All shared spans come before all own spans."""
    count = 0
    for part in (0, 2):
        earlier = count
        for lane in range(lanes):
            span = (first_lane + lane) // group * 4 + part
            start, stop, run = bounds[span], bounds[span + 1], space + (count - 1) * RUN_SIZE
            if start >= stop:
                continue
            if count == earlier or start > run[1] or stop < run[0]:
                run, count = run + RUN_SIZE, count + 1
                clear(run, RUN_SIZE)
                run[0], run[1], run[2] = start, stop, lane
            run[0], run[1], run[3] = min(run[0], start), max(run[1], stop), lane + 1
            run[LANES + lane], run[2 * LANES + lane] = start, stop
    return space, count, RUN_SIZE


@compiled
def runs_in_cache(runs: Runs, pages: Pointer, space: Pointer) -> Runs:
    """The same keys in the same order, by where they lie in a paged cache. These runs have only their heads."""
    count = 0
    for index in range(runs[1]):
        key, stop = run_rows(runs, index)
        earlier = count
        while key < stop:
            page, skipped = divmod(key, PAGE_SIZE)
            row = pages[page] * PAGE_SIZE + skipped
            keys = min(PAGE_SIZE - skipped, stop - key)
            run = space + (count - 1) * RUN_HEAD
            if count == earlier or run[1] != row:
                run, count = run + RUN_HEAD, count + 1
                run[0] = row
                run[2], run[3] = _run_lanes(runs, index)
            run[1] = row + keys
            key += keys
    return space, count, RUN_HEAD


@inlined
def run_rows(runs: Runs, index: int) -> tuple[int, int]:
    """Return the start and the stop of one run of key rows."""
    run = runs[0] + index * runs[2]
    return int(run[0]), int(run[1])


@inlined
def _run_lanes(runs: Runs, index: int) -> tuple[int, int]:
    run = runs[0] + index * runs[2]
    return int(run[2]), int(run[3])


@inlined
def _rows_ahead(runs: Runs, index: int, key: int, distance: int) -> int:
    """The row that comes so many after `key`, which near the end of a run is in the next one."""
    beyond = key + distance - run_rows(runs, index)[1]
    return run_rows(runs, index + 1)[0] + beyond if beyond >= 0 and index + 1 < runs[1] else key + distance


@compiled
def dot_with_rows(runs: Runs, matrix: HeadRows, lanes: Pointer, products: Pointer) -> None:
    """products[key] = sum over d of matrix[key, d] * lanes[d]"""
    first, stride, size = matrix
    for index in range(runs[1]):
        start, stop = run_rows(runs, index)
        for key in range(start, stop, TILE_ROWS):
            count, upcoming = min(TILE_ROWS, stop - key), first + _rows_ahead(runs, index, key, 2 * TILE_ROWS) * stride
            narrow_tile(
                first + key * stride, stride, 1, lanes, LANES, products, LANES, count, size, OVERWRITE, upcoming, PACE
            )
            products = products + count * LANES


@compiled
def sum_of_rows(runs: Runs, matrix: HeadRows, weights: Pointer, sums: Pointer, width: int, spare: Pointer) -> None:
    """sums[lane, d] = sum over keys of weights[key, lane] * matrix[key, d]

    The rows of `sums` are `width` long, and `spare` has room for KEYS_AT_ONCE such rows.
    """
    first, stride, size = matrix
    clear(sums, LANES * width)
    for index in range(runs[1]):
        start, stop = run_rows(runs, index)
        first_lane, stop_lane = _run_lanes(runs, index)
        for key in range(start, stop, KEYS_AT_ONCE):
            rows, step, count = first + key * stride, stride, min(KEYS_AT_ONCE, stop - key)
            following = first + _rows_ahead(runs, index, key, count) * stride
            if size % WIDE:  # whole vectors would overrun the matrix
                copy(rows, stride, spare, width, count, size)
                rows, step = spare, width
            for lane in range(first_lane, stop_lane, TILE_ROWS):
                lanes = min(TILE_ROWS, stop_lane - lane)
                for d in range(0, size, WIDE):
                    a, b, c, upcoming = weights + lane, rows + d, sums + lane * width + d, following + d * count
                    wide_tile(a, 1, LANES, b, step, c, width, lanes, count, CONTINUE, upcoming, WIDE * FLOAT)
            weights = weights + count * LANES


@compiled
def to_weights(runs: Runs, products: Pointer, slopes: Pointer, scale: float, softcap: float) -> tuple[int, Vec, Vec]:
    """Turn products into unnormalized softmax weights in place. Returns the keys' number, the peaks and the totals.

    With a soft cap, its derivative goes to `slopes`.
    """
    keys, peak = 0, splat(-math.inf)
    for index in range(runs[1]):
        start, stop = run_rows(runs, index)
        run = runs[0] + index * RUN_SIZE
        starts, stops = load(run + LANES), load(run + 2 * LANES)
        for key in range(start, stop):
            score = load(products + keys * LANES) * scale
            if softcap:
                capped = tanh(score / softcap)
                score = capped * softcap
                store(slopes + keys * LANES, 1.0 - capped * capped)
            score = where_less(key, starts, -math.inf, where_less(key, stops, score, -math.inf))
            store(products + keys * LANES, score)
            keys, peak = keys + 1, maximum(peak, score)
    total, lost = splat(0.0), splat(0.0)
    for at in range(0, keys * LANES, LANES):
        weight = exp(load(products + at) - peak)
        store(products + at, weight)
        rounded = total + weight
        total, lost = rounded, lost + ((total - rounded) + weight)  # or a long tail of small weights would vanish
    return keys, peak, total + lost
