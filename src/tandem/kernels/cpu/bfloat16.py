"""Products in bfloat16: both matrices are rounded to it, and the sums and the result stay float32.

Where the processor is fast at it, two neighbouring terms share the 32 bits of a float, and one instruction multiplies
such pairs. A product then treats each pair as one term. Other processors multiply the rounded values as float32.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from tandem.kernels.cpu.launch import Switch, compiled, inlined
from tandem.kernels.cpu.simd import (
    INT32,
    LANES,
    VECTOR,
    Pointer,
    emit_fma,
    emit_shuffle,
    instruction,
    prefetch,
    spare_tile,
    vec,
)
from tandem.kernels.cpu.vectors import read, write
from tandem.kernels.cpu.widening import BFLOAT16, FLOAT32, Lines, widen
from tandem.system.processor import has_bfloat16

HAS_INSTRUCTION = has_bfloat16()
PIECE = LANES * LANES  # values of a line that are widened at once
LINES_AHEAD = 4  # how far the cache fetches ahead

# A matrix of [depth, columns] as it is stored: the first element, the kind, the two strides and the two sizes.
# The last item says whether it is to be rounded.
Source = tuple[Pointer, int, int, int, int, int, int]


def emit_pair_fma(builder: Any, a: Any, b: Any, sums: Any, native: bool = HAS_INSTRUCTION) -> Any:
    """Emit `sums` plus the product of each lane's upper bfloat16 values, plus that of its lower ones: `vdpbf16ps`."""
    words = ir.VectorType(INT32, sums.type.count)
    a, b = (builder.bitcast(pairs, words) for pairs in (a, b))
    if native:
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * words.count}"
        signature = ir.FunctionType(sums.type, [sums.type, words, words])
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [sums, a, b])
    for take, operand in ((builder.and_, words(0xFFFF0000)), (builder.shl, words(16))):
        left, right = (builder.bitcast(take(pairs, operand), sums.type) for pairs in (a, b))
        sums = emit_fma(builder, left, right, sums)
    return sums


def _emit_rounded(builder: Any, values: Any) -> Any:
    """Round to the nearest bfloat16, and a tie to the even one. Returns the bits of that value as a float32."""
    words = ir.VectorType(INT32, LANES)
    bits = builder.bitcast(values, words)
    half = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
    nearest = builder.and_(builder.add(bits, half), words(0xFFFF0000))
    return builder.select(builder.fcmp_unordered("uno", values, values), words(0x7FC00000), nearest)


_rounded = instruction(vec(vec))(lambda builder, values: builder.bitcast(_emit_rounded(builder, values), VECTOR))


@instruction(vec(vec, vec))
def _paired(builder: Any, lower: Any, upper: Any) -> Any:
    """Round two vectors, and put each lane's two values into its two halves."""
    lower, upper = (_emit_rounded(builder, values) for values in (lower, upper))
    return builder.bitcast(builder.or_(upper, builder.lshr(lower, lower.type(16))), VECTOR)


_even_lanes = instruction(vec(vec, vec))(lambda builder, a, b: emit_shuffle(builder, a, b, [*range(0, 2 * LANES, 2)]))
_odd_lanes = instruction(vec(vec, vec))(lambda builder, a, b: emit_shuffle(builder, a, b, [*range(1, 2 * LANES, 2)]))


@inlined
def terms_in(depth: int, pairs: Switch) -> int:
    """Count the terms of a sum over so many values."""
    return depth if pairs is None else (depth + 1) // 2


@compiled
def read_block(
    source: Source, pairs: Switch, front: int, terms: int, left: int, columns: int, target: Pointer
) -> tuple[Pointer, int, int]:
    """Write a block of [terms, columns] as a product takes it, in the source's order. Returns it with its strides."""
    memory, kind, row, column, depth, width, rounds = source
    if row == 1:
        matrix = memory, kind, column, depth
        first, lines, start, count = left, columns, front, terms
    else:
        matrix = memory, kind, row, width
        first, lines, start, count = front, terms, left, columns
    if pairs is None:
        at_once = 1 if rounds and kind != BFLOAT16 else lines  # a line is rounded while it is in the first cache
        for line in range(0, lines, max(1, at_once)):
            values = target + line * count
            widen(matrix, first + line, at_once, start, count, values)
            for at in range(0, count if rounds and kind != BFLOAT16 else 0, LANES):
                write(values + at, count - at, _rounded(read(values + at, count - at)))
    elif row == 1:
        _pair_along(matrix, first, lines, start, count, target)
    else:
        _pair_across(matrix, depth, first, lines, start, count, target)
    return (target, 1, terms) if row == 1 else (target, columns, 1)


@inlined
def _as_floats(matrix: Lines, line: int, start: int, count: int, spare: Pointer) -> Pointer:
    """Find a piece of a line as float32: in place, or else widened into `spare`."""
    if matrix[1] != FLOAT32:
        widen(matrix, line, 1, start, count, spare)
        return spare
    values = matrix[0] + (line * matrix[2] + start)
    for at in range(0, count, LANES):
        prefetch(values + (LINES_AHEAD * matrix[2] + at))
    return values


@compiled
def _pair_along(matrix: Lines, first: int, lines: int, start: int, pairs: int, target: Pointer) -> None:
    """Pair the neighbours within each line. The last value of an odd line gets a zero."""
    spare = spare_tile()
    for line in range(lines):
        for done in range(0, 2 * pairs, PIECE):
            count = min(PIECE, 2 * pairs - done, matrix[3] - 2 * start - done)
            values = _as_floats(matrix, first + line, 2 * start + done, count, spare)
            for at in range(0, count, 2 * LANES):
                a = read(values + at, count - at)
                b = read(values + at + LANES, count - at - LANES)
                pair = (done + at) // 2
                write(target + line * pairs + pair, pairs - pair, _paired(_even_lanes(a, b), _odd_lanes(a, b)))


@compiled
def _pair_across(matrix: Lines, lines: int, first: int, pairs: int, start: int, count: int, target: Pointer) -> None:
    """Pair neighbouring lines. The last of an odd number of `lines` gets zeros."""
    spare_lower = spare_tile()
    spare_upper = spare_tile()
    for pair in range(pairs):
        line = 2 * (first + pair)
        for done in range(0, count, PIECE):
            size = min(PIECE, count - done)
            upper_size = size if line + 1 < lines else 0
            lower = _as_floats(matrix, line, start + done, size, spare_lower)
            upper = _as_floats(matrix, line + 1, start + done, upper_size, spare_upper)
            for at in range(0, size, LANES):
                both = _paired(read(lower + at, size - at), read(upper + at, upper_size - at))
                write(target + pair * count + done + at, size - at, both)
