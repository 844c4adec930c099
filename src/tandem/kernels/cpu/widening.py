"""Turns a block of a 16-bit or quantized matrix into float32, with PyTorch's bits, for a product to read."""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from tandem.kernels.compact import Stored
from tandem.kernels.cpu.launch import compiled
from tandem.kernels.cpu.memory import FLOAT
from tandem.kernels.cpu.simd import (
    FEATURES,
    HALF,
    HALF_VECTOR,
    INT32,
    LANES,
    VECTOR,
    Pointer,
    emit_shuffle,
    emit_store,
    floats,
    instruction,
    store,
    vec,
)
from tandem.kernels.cpu.vectors import copy
from tandem.kernels.nf4 import BLOCK, LEVELS, NF4
from tandem.kernels.quantized import MXFP4, Quantized

FLOAT32, BFLOAT16, FLOAT16, IN_NF4, IN_MXFP4, IN_FP8 = range(6)  # to the last, the logarithm of its block is added
MXFP4_BLOCK = MXFP4.BLOCK
KINDS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
CONVERTS_FLOAT16 = any(feature in FEATURES for feature in ("+f16c", "+neon"))

# A matrix as lines that are contiguous in memory, be they its rows or its columns: the first element, the kind, the
# stride from one line to the next, and the length of a line.
Lines = tuple[Pointer, int, int, int]


def describe(matrix: Stored) -> tuple[Tensor, int, int, int]:
    """Return what a kernel needs to read a matrix: its memory, its kind, its row stride and its column stride."""
    if isinstance(matrix, Quantized):
        strides = (1, matrix.words.stride(0)) if matrix.transposed else (matrix.words.stride(0), 1)
        kinds: dict[type, int] = {NF4: IN_NF4, MXFP4: IN_MXFP4}
        return matrix.words, kinds.get(type(matrix), IN_FP8 + matrix.block.bit_length() - 1), *strides
    matrix = matrix if 1 in matrix.stride() else matrix.contiguous()
    return matrix, KINDS.get(matrix.dtype, FLOAT32), matrix.stride(0), matrix.stride(1)


@compiled
def stride_bytes(kind: int, stride: int) -> int:
    """The distance from one line to the next."""
    return stride * (2 if kind in (BFLOAT16, FLOAT16) else FLOAT)


@compiled
def widen(matrix: Lines, first: int, lines: int, start: int, count: int, target: Pointer) -> None:
    """Write `count` values of each line, as [lines, count]. If quantized, `start` and `count` are whole vectors."""
    source, kind, stride, length = matrix
    whole = count // LANES * LANES
    for line in range(lines):
        row = target + line * count
        origin = (first + line) * stride
        codes = source + origin
        if kind == FLOAT32:
            copy(codes + start, 0, row, 0, 1, count)
        elif kind == IN_NF4:
            scales = codes + length // 8
            for at in range(0, count, LANES):
                index = start + at
                store(row + at, _nf4_levels(codes + index // 8) * scales[index // BLOCK])
        elif kind == IN_MXFP4:
            scales = codes + length // 8
            for at in range(0, count, LANES):
                index = start + at
                store(row + at, _mxfp4_levels(codes + index // 8) * _power_of_two(scales, index // MXFP4_BLOCK))
        elif kind >= IN_FP8:
            scales = codes + length // 4
            for at in range(0, count, LANES):
                index = start + at
                store(row + at, _fp8_levels(codes + index // 4) * scales[index >> (kind - IN_FP8)])
        elif kind == BFLOAT16:
            for at in range(0, whole, LANES):
                _from_bfloat16(source, origin + start + at, row + at)
            for at in range(whole, count):
                _one_from_bfloat16(source, origin + start + at, row + at)
        else:
            for at in range(0, whole, LANES):
                _from_float16(source, origin + start + at, row + at)
            for at in range(whole, count):
                _one_from_float16(source, origin + start + at, row + at)


def _define_widening(kind: int, lanes: int) -> Any:
    """`widening(source, index, target)` converts so many 16-bit values, from that index."""
    halves, integers, singles = (ir.VectorType(item, lanes) for item in (ir.IntType(16), INT32, ir.FloatType()))

    def emit(builder: Any, source: Any, index: Any, target: Any) -> None:
        first = builder.gep(builder.bitcast(source, halves.element.as_pointer()), [index])
        loaded = builder.load(builder.bitcast(first, halves.as_pointer()), align=2, typ=halves)
        bits = builder.zext(loaded, integers)
        if kind == BFLOAT16:
            values = builder.bitcast(builder.shl(bits, integers(16)), singles)
        elif CONVERTS_FLOAT16:
            values = builder.fpext(builder.bitcast(loaded, ir.VectorType(ir.HalfType(), lanes)), singles)
        else:  # LLVM would call a function that Numba does not have
            magnitude = builder.shl(builder.and_(bits, integers(0x7FFF)), integers(13))
            scaled = builder.bitcast(builder.fmul(builder.bitcast(magnitude, singles), singles(2.0**112)), integers)
            is_finite = builder.icmp_unsigned("<", magnitude, integers(0x1F << 23))
            unsigned = builder.select(is_finite, scaled, builder.or_(magnitude, integers(0xFF << 23)))
            sign = builder.shl(builder.and_(bits, integers(0x8000)), integers(16))
            values = builder.bitcast(builder.or_(sign, unsigned), singles)
        emit_store(builder, target, values)

    return instruction(types.void(floats, types.int64, floats))(emit)


_from_bfloat16 = _define_widening(BFLOAT16, LANES)
_from_float16 = _define_widening(FLOAT16, LANES)
_one_from_bfloat16 = _define_widening(BFLOAT16, 1)
_one_from_float16 = _define_widening(FLOAT16, 1)


@instruction(types.float32(floats, types.int64))
def _power_of_two(builder: Any, exponents: Any, index: Any) -> Any:
    """The float whose exponent is the byte at this index."""
    byte = builder.load(builder.gep(builder.bitcast(exponents, cgutils.voidptr_t), [index]))
    return builder.bitcast(builder.shl(builder.zext(byte, INT32), INT32(23)), ir.FloatType())


@instruction(vec(floats))
def _fp8_levels(builder: Any, source: Any) -> Any:
    """The LANES floats of 8 bits at this address."""
    codes, integers = (ir.VectorType(item, LANES) for item in (ir.IntType(8), INT32))
    bits = builder.sext(builder.load(builder.bitcast(source, codes.as_pointer()), align=1, typ=codes), integers)
    in_place = builder.and_(builder.shl(bits, integers(20)), integers(0x7F << 20 | 1 << 31))
    return builder.fmul(builder.bitcast(in_place, VECTOR), VECTOR(2.0**120))  # the exponents' biases differ by 120


@instruction(vec(floats))
def _nf4_levels(builder: Any, source: Any) -> Any:
    return _emit_levels(builder, source, "nf4_levels", LEVELS, [4, 0])


@instruction(vec(floats))
def _mxfp4_levels(builder: Any, source: Any) -> Any:
    return _emit_levels(builder, source, "mxfp4_levels", MXFP4.LEVELS, [0, 4])


def _emit_levels(builder: Any, source: Any, name: str, values: tuple[float, ...], shifts: list[int]) -> Any:
    """The levels of the LANES codes of 4 bits at this address. `shifts` says where a byte has its two."""
    pairs = ir.VectorType(ir.IntType(8), HALF)
    integers = ir.VectorType(INT32, LANES)
    loaded = builder.load(builder.bitcast(source, pairs.as_pointer()), align=1, typ=pairs)
    doubled = builder.zext(emit_shuffle(builder, loaded, loaded, [lane // 2 for lane in range(LANES)]), integers)
    codes = builder.and_(builder.lshr(doubled, integers(shifts * HALF)), integers(15))

    def permute(name: str, table: Any, indices: Any) -> Any:
        signature = ir.FunctionType(table.type, [table.type, indices.type])
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [table, indices])

    if "+avx512f" in FEATURES:
        return permute("llvm.x86.avx512.permvar.sf.512", VECTOR(list(values)), codes)
    if "+avx2" in FEATURES:
        halves = []
        for first in (0, HALF):
            own = emit_shuffle(builder, codes, codes, [*range(first, first + HALF)])
            low = permute("llvm.x86.avx2.permps", HALF_VECTOR(list(values[:HALF])), own)
            high = permute("llvm.x86.avx2.permps", HALF_VECTOR(list(values[HALF:])), own)
            halves.append(builder.select(builder.icmp_unsigned("<", own, own.type(HALF)), low, high))
        return emit_shuffle(builder, halves[0], halves[1], [*range(LANES)])
    table = cgutils.global_constant(builder, name, ir.ArrayType(ir.FloatType(), LANES)(list(values)))
    levels = VECTOR(None)
    for lane in map(INT32, range(LANES)):
        level = builder.load(builder.gep(table, [INT32(0), builder.extract_element(codes, lane)]))
        levels = builder.insert_element(levels, level, lane)
    return levels
