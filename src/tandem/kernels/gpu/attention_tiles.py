"""How attention walks a tree.

A program takes the queries of one key head in lanes, a lane for each token and query head. It visits keys in blocks
that are cut by position in the query's own sequence, wherever their rows lie and wherever the shared span ends. A
block that a lane cannot see leaves its sums as they were. So a query gets the same bits in a packed tree, in a prompt
being cached and in a decode step, whatever shares its tile.
"""

import triton
import triton.language as tl

from tandem.kernels.gpu.common import Scalar
from tandem.kernels.interface import PAGE_SIZE

FAR = tl.constexpr(2**30)
PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def lanes_from(first: Scalar, stop: Scalar, key_head: Scalar, GROUP: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Each lane's token and query head, and whether it is in use."""
    lane = first + tl.arange(0, LANES)
    return lane // GROUP, key_head * GROUP + lane % GROUP, lane < stop


@triton.jit
def load_rows(starts: tl.tensor, used: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Load a tile of rows, with zeros for those that are not `used` and beyond SIZE columns."""
    column = tl.arange(0, WIDTH)[None, :]
    return tl.load(starts[:, None] + column, used[:, None] & (column < SIZE), 0.0)


@triton.jit
def store_rows(starts: tl.tensor, values: tl.tensor, used: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Store the rows of a tile that are `used`."""
    column = tl.arange(0, WIDTH)[None, :]
    tl.store(starts[:, None] + column, values, used[:, None] & (column < SIZE))


@triton.jit
def sequences(bounds: tl.tensor, token: tl.tensor, used: tl.tensor, hidden: tl.tensor) -> tl.tuple:
    """Each lane's branch (shared start, shared length, own start), and the first position that it sees and the end."""
    shared_start = tl.load(bounds + 4 * token, used, 0)
    shared = tl.load(bounds + 4 * token + 1, used, 0) - shared_start
    own_start = tl.load(bounds + 4 * token + 2, used, 0)
    length = shared + tl.load(bounds + 4 * token + 3, used, 0) - own_start
    return shared_start, shared, own_start, tl.load(hidden + token, used, 0), length


@triton.jit
def next_stretch(
    bounds: tl.tensor, token: tl.tensor, shared_start: tl.tensor, shared: tl.tensor, own_start: tl.tensor,
    done: tl.tensor, length: tl.tensor, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Follow the branch of the first unfinished lane. Its siblings come along through the whole blocks of their prompt.

    Returns that branch, the position up to which each lane follows it, and the positions to visit.
    """
    leader = bounds + 4 * tl.min(tl.where(done < length, token, FAR), 0)
    trunk_start, branch_start = tl.load(leader), tl.load(leader + 2)
    trunk = tl.load(leader + 1) - trunk_start
    until = tl.where(own_start == branch_start, length, tl.minimum(length, trunk // KEYS * KEYS))
    until = tl.where((shared_start == trunk_start) & (shared == trunk), until, 0)
    start = tl.min(tl.where(done < until, done, FAR), 0) // KEYS * KEYS
    stop = tl.max(tl.where(done < until, until, 0), 0)
    return trunk_start, trunk, branch_start, until, start, stop


@triton.jit
def rows_at(position: tl.tensor, trunk_start: Scalar, trunk: Scalar, branch_start: Scalar) -> tl.tensor:
    """Map positions in a sequence to the rows of its keys: first the shared prompt's, and then its own."""
    return (position + tl.where(position < trunk, trunk_start, branch_start - trunk)).to(tl.int64)
