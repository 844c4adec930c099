"""Vectors and pointers for Numba, written as LLVM instructions.

A `Vec` is 16 floats on every machine: LLVM maps it to one AVX-512, two AVX2 or four NEON registers. Every operation
is a correctly rounded one, and none is reordered or fused, so a kernel's bits follow from its source alone.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_cast, models, overload, register_model

from tandem.system.processor import features

LANES = 16
HALF = 8
VECTOR, HALF_VECTOR = (ir.VectorType(ir.FloatType(), lanes) for lanes in (LANES, HALF))
INT32 = ir.IntType(32)
FEATURES = features()

# Numba infers the types of compiled code; these names are for the reader.
Vec = Any
Pointer = Any


class VecType(types.Type):
    """Numba's type for a `Vec`."""

    def __init__(self) -> None:
        super().__init__(name="Vec")


@register_model(VecType)
class VecModel(models.PrimitiveModel):
    """Tells Numba to hold a `Vec` as an LLVM vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


vec = VecType()
floats = types.CPointer(types.float32)


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that compiled code can call. Numbers widen to vectors."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typer(typing_context: Any, *given: Any) -> Any:
            def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                values = zip(cgutils.unpack_tuple(builder, packed[0]), given, signature.args, strict=True)
                result = emit(builder, *(context.cast(builder, *cast) for cast in values))
                return context.get_dummy_value() if result is None else result

            return signature.return_type(types.StarArgTuple.from_types(given)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return decorate


def emit_shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    """Emit a vector of the lanes that `order` picks from two vectors laid end to end."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(order)), order))


def emit_splat(builder: Any, value: Any, kind: Any = VECTOR) -> Any:
    """Emit a vector with this value in every lane."""
    single = builder.insert_element(ir.Constant(kind, None), value, INT32(0))
    return emit_shuffle(builder, single, single, [0] * kind.count)


def emit_load(builder: Any, pointer: Any, kind: Any = VECTOR) -> Any:
    """Emit a load, which need not be aligned to a vector."""
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=4, typ=kind)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    """Emit a store, which need not be aligned to a vector."""
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Emit a hint to fetch this address into the cache."""
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, INT32(0), INT32(2), INT32(1)])  # a read of data, kept in the second level


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emit `a * b + c`, rounded once."""
    kind = ir.FunctionType(a.type, [a.type] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fma.v{a.type.count}f32"), [a, b, c])


def emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    """Emit the larger of two values, lane by lane."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_fold(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Emit a reduction of all the lanes, in a fixed order."""
    for distance in (8, 4, 2, 1):
        value = combine(value, emit_shuffle(builder, value, value, [lane ^ distance for lane in range(LANES)]))
    return builder.extract_element(value, INT32(0))


@lower_cast(types.Number, vec)
def _widen(context: Any, builder: Any, number_type: Any, _: Any, value: Any) -> Any:
    return emit_splat(builder, context.cast(builder, value, number_type, types.float32))


splat = instruction(vec(vec))(lambda builder, value: value)
load = instruction(vec(floats))(emit_load)
store = instruction(types.void(floats, vec))(emit_store)
prefetch = instruction(types.void(floats))(emit_prefetch)
fma = instruction(vec(vec, vec, vec))(emit_fma)
maximum = instruction(vec(vec, vec))(emit_maximum)
lane_sum = instruction(types.float32(vec))(lambda builder, value: emit_fold(builder, value, builder.fadd))
lane_max = instruction(types.float32(vec))(
    lambda builder, value: emit_fold(builder, value, lambda a, b: emit_maximum(builder, a, b))
)


@instruction(vec(vec, vec, vec, vec))
def where_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Choose `then` in the lanes where `a < b`, and `otherwise` in the others."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@instruction(vec(vec))
def sqrt(builder: Any, value: Any) -> Any:
    """Take the square root of each lane."""
    kind = ir.FunctionType(VECTOR, [VECTOR])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{LANES}f32"), [value])


@instruction(vec(vec))
def low_bits_as_exponent(builder: Any, value: Any) -> Any:
    """Make powers of two, by shifting each lane's low bits into its exponent."""
    integers = ir.VectorType(INT32, LANES)
    return builder.bitcast(builder.shl(builder.bitcast(value, integers), integers([23] * LANES)), VECTOR)


@instruction(types.void(floats, floats))
def copy_half(builder: Any, source: Any, target: Any) -> None:
    """Copy HALF floats."""
    emit_store(builder, target, emit_load(builder, source, HALF_VECTOR))


@instruction(floats())
def spare_lanes(builder: Any) -> Any:
    """Room for one vector on the caller's stack."""
    return cgutils.alloca_once(builder, ir.FloatType(), size=LANES)


@instruction(floats())
def spare_tile(builder: Any) -> Any:
    """Room for LANES vectors on the caller's stack."""
    return cgutils.alloca_once(builder, ir.FloatType(), size=LANES * LANES)


@instruction(vec(floats))
def lane_sums(builder: Any, tile: Any) -> Any:
    """Sum the lanes of each of LANES vectors, in a third of the operations of a `lane_sum` for each."""
    vectors = [emit_load(builder, builder.gep(tile, [INT32(row * LANES)])) for row in range(LANES)]
    even, odd = (list(range(first, 2 * LANES, 2)) for first in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [builder.fadd(emit_shuffle(builder, a, b, even), emit_shuffle(builder, a, b, odd)) for a, b in pairs]
    return vectors[0]


@instruction(types.void(floats, types.int64, floats, types.int64))
def transpose_8x8(builder: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> None:
    """Transpose a block of 8 x 8 floats in registers."""

    def row(pointer: Any, stride: Any, index: int) -> Any:
        return builder.gep(pointer, [builder.mul(stride, stride.type(index))])

    rows = [emit_load(builder, row(source, source_stride, i), HALF_VECTOR) for i in range(8)]
    for distance in (1, 2, 4):  # swap the off-diagonal blocks of each size
        for upper in (i for i in range(8) if not i & distance):
            a = rows[upper]
            b = rows[upper + distance]
            order = [8 + j - distance if j & distance else j for j in range(8)]
            rows[upper] = emit_shuffle(builder, a, b, order)
            rows[upper + distance] = emit_shuffle(builder, a, b, [j + distance for j in order])
    for index, values in enumerate(rows):
        emit_store(builder, row(target, target_stride, index), values)


def _define_operator(function: Any, applies: Callable[[Any, Any], bool], implementation: Any) -> None:
    overload(function)(lambda a, b: (lambda a, b: implementation(a, b)) if applies(a, b) else None)


def _define_arithmetic(emit: Any, *functions: Any) -> None:
    implementation = instruction(vec(vec, vec))(emit)
    for function in functions:
        _define_operator(function, lambda a, b: vec in (a, b), implementation)


_define_arithmetic(ir.IRBuilder.fadd, operator.add, operator.iadd)
_define_arithmetic(ir.IRBuilder.fsub, operator.sub, operator.isub)
_define_arithmetic(ir.IRBuilder.fmul, operator.mul, operator.imul)
_define_arithmetic(ir.IRBuilder.fdiv, operator.truediv)
_define_operator(
    operator.add,
    lambda a, b: a == floats and isinstance(b, types.Integer),
    instruction(floats(floats, types.int64))(lambda builder, pointer, offset: builder.gep(pointer, [offset])),
)
