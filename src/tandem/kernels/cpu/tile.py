"""The register tile: the inner loop of every matrix product and of attention.

Each output is one chain of fused multiply-adds in depth order. No lane ever meets another, so an output's bits do not
depend on the tile's size or on its place in the tile.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from tandem.kernels.cpu.simd import (
    INT32,
    LANES,
    VECTOR,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    floats,
    instruction,
)

# What happens to the values that are already in the output.
OVERWRITE, ADD, CONTINUE = 0, 1, 2  # CONTINUE starts the chain from them

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
# As many sums as fit the registers: 16 of AVX-512's 32, 12 of AVX2's 16, 24 of NEON's 32.
TILE_ROWS, _WIDE_VECTORS = (8, 2) if "+avx512f" in _FEATURES else (6, 1)
WIDE = _WIDE_VECTORS * LANES


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, INT32, INT32, INT32])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, [pointer, INT32(0), INT32(2), INT32(1)])  # a read of data, kept in the second level


def _define_tile(vectors: int) -> Any:
    """`tile(a, a_row, a_step, b, b_step, c, c_row, rows, depth, mode, upcoming)`

    c[i * c_row + j] = sum over k < depth of a[i * a_row + k * a_step] * b[k * b_step + j], for i < rows <= TILE_ROWS.
    Meanwhile `depth * TILE_ROWS` floats from `upcoming` are fetched into the cache; it need not be a valid address.
    """

    def emit(builder: Any, *arguments: Any) -> None:
        a, a_row, a_step, b, b_step, c, c_row, rows, depth, mode, upcoming = arguments
        number = rows.type

        def at(pointer: Any, index: Any, stride: Any, vector: int = 0) -> Any:
            return builder.gep(pointer, [builder.add(builder.mul(index, stride), number(vector * LANES))])

        # Rows past the end repeat the last one, and store the same values to the same place.
        last = builder.sub(rows, number(1))
        row_of = [builder.select(builder.icmp_signed("<", number(i), rows), number(i), last) for i in range(TILE_ROWS)]
        cells = [(i, j) for i in range(TILE_ROWS) for j in range(vectors)]
        outputs = {(i, j): at(c, row_of[i], c_row, j) for i, j in cells}
        sums = {cell: cgutils.alloca_once_value(builder, ir.Constant(VECTOR, None)) for cell in cells}
        a_rows = [at(a, row, a_row) for row in row_of]

        for cell in cells:
            _emit_prefetch(builder, outputs[cell])
        with builder.if_then(builder.icmp_signed("==", mode, number(CONTINUE))):
            for cell in cells:
                builder.store(emit_load(builder, outputs[cell]), sums[cell])
        with cgutils.for_range(builder, depth) as loop:
            _emit_prefetch(builder, at(upcoming, loop.index, number(TILE_ROWS)))
            b_vectors = [emit_load(builder, at(b, loop.index, b_step, j)) for j in range(vectors)]
            for i in range(TILE_ROWS):
                a_value = emit_splat(builder, builder.load(at(a_rows[i], loop.index, a_step)))
                for j in range(vectors):
                    builder.store(emit_fma(builder, a_value, b_vectors[j], builder.load(sums[i, j])), sums[i, j])
        with builder.if_then(builder.icmp_signed("==", mode, number(ADD))):
            for cell in cells:
                builder.store(builder.fadd(emit_load(builder, outputs[cell]), builder.load(sums[cell])), sums[cell])
        for cell in cells:
            emit_store(builder, outputs[cell], builder.load(sums[cell]))

    i64 = types.int64
    return instruction(types.void(floats, i64, i64, floats, i64, floats, i64, i64, i64, i64, floats))(emit)


narrow_tile = _define_tile(1)  # LANES columns
wide_tile = _define_tile(_WIDE_VECTORS)  # WIDE columns
