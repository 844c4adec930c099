"""The register tile: the inner loop of every matrix product and of attention.

Each output is one chain of fused multiply-adds in depth order. No lane ever meets another, so an output's bits do not
depend on the tile's size or on its place in the tile.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tandem.kernels.cpu.simd import (
    FEATURES,
    LANES,
    VECTOR,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    floats,
    instruction,
)

# What happens to the values that are already in the output.
OVERWRITE, ADD, CONTINUE = 0, 1, 2  # CONTINUE starts the chain from them

# As many sums as fit the registers: 16 of AVX-512's 32, 12 of AVX2's 16, 24 of NEON's 32.
TILE_ROWS, WIDE_VECTORS = (8, 2) if "+avx512f" in FEATURES else (6, 1)
WIDE = WIDE_VECTORS * LANES
UNROLL = 4


def define_tile(vectors: int, kind: Any = VECTOR, fma: Any = emit_fma) -> Any:
    """`tile(a, a_row, a_step, b, b_step, c, c_row, rows, depth, mode, upcoming, pace)`

    c[i * c_row + j] = sum over k < depth of a[i * a_row + k * a_step] * b[k * b_step + j], for i < rows <= TILE_ROWS.
    Meanwhile the cache fetches `upcoming` plus `k * pace` bytes for each even k. That need not be a valid address.
    """

    def emit(builder: Any, *arguments: Any) -> None:
        a, a_row, a_step, b, b_step, c, c_row, rows, depth, mode, upcoming, pace = arguments
        number = rows.type

        def at(pointer: Any, index: Any, stride: Any, vector: int = 0) -> Any:
            return builder.gep(pointer, [builder.add(builder.mul(index, stride), number(vector * LANES))])

        # Rows past the end repeat the last one, and store the same values to the same place.
        last = builder.sub(rows, number(1))
        row_of = [builder.select(builder.icmp_signed("<", number(i), rows), number(i), last) for i in range(TILE_ROWS)]
        cells = [(i, j) for i in range(TILE_ROWS) for j in range(vectors)]
        outputs = {(i, j): at(c, row_of[i], c_row, j) for i, j in cells}
        sums = {cell: cgutils.alloca_once_value(builder, ir.Constant(kind, None)) for cell in cells}
        a_rows = [at(a, row, a_row) for row in row_of]
        upcoming = builder.bitcast(upcoming, cgutils.voidptr_t)

        def add_term(k: Any) -> None:
            b_vectors = [emit_load(builder, at(b, k, b_step, j), kind) for j in range(vectors)]
            for i in range(TILE_ROWS):
                a_value = emit_splat(builder, builder.load(at(a_rows[i], k, a_step)), kind)
                for j in range(vectors):
                    builder.store(fma(builder, a_value, b_vectors[j], builder.load(sums[i, j])), sums[i, j])

        for cell in cells:
            emit_prefetch(builder, outputs[cell])
        with builder.if_then(builder.icmp_signed("==", mode, number(CONTINUE))):
            for cell in cells:
                builder.store(emit_load(builder, outputs[cell], kind), sums[cell])
        unrolled = builder.and_(depth, number(-UNROLL))
        with cgutils.for_range_slice(builder, number(0), unrolled, number(UNROLL)) as (front, _):
            for offset in range(UNROLL):
                k = builder.add(front, number(offset), flags=["nsw"])
                if offset % 2 == 0:
                    emit_prefetch(builder, at(upcoming, k, pace))
                add_term(k)
        with cgutils.for_range(builder, depth, start=unrolled) as loop:
            add_term(loop.index)
        with builder.if_then(builder.icmp_signed("==", mode, number(ADD))):
            for cell in cells:
                before = emit_load(builder, outputs[cell], kind)
                builder.store(builder.fadd(before, builder.load(sums[cell])), sums[cell])
        for cell in cells:
            emit_store(builder, outputs[cell], builder.load(sums[cell]))

    i64 = types.int64
    return instruction(types.void(floats, i64, i64, floats, i64, floats, i64, i64, i64, i64, floats, i64))(emit)


narrow_tile = define_tile(1)  # LANES columns
wide_tile = define_tile(WIDE_VECTORS)
