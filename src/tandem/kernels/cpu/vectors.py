"""Functions on vectors. The end of a row takes the same instructions as its middle, unlike in PyTorch."""

from tandem.kernels.cpu.launch import compiled, inlined
from tandem.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vec,
    fma,
    load,
    low_bits_as_exponent,
    maximum,
    spare_lanes,
    splat,
    store,
    transpose_8x8,
    where_less,
)

LOG2_E = 1.4426950408889634
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469057e-4  # ln 2 in two parts; the first multiplies without rounding
ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer and leaves a biased exponent in the low bits


@inlined
def read(source: Pointer, count: int, fill: float = 0.0) -> Vec:
    """Load up to `count` floats; the other lanes are `fill`."""
    if count >= LANES:
        return load(source)
    lanes = spare_lanes()
    store(lanes, fill)
    for lane in range(count):
        lanes[lane] = source[lane]
    return load(lanes)


@inlined
def write(target: Pointer, count: int, value: Vec) -> None:
    """Store up to `count` floats."""
    if count >= LANES:
        store(target, value)
        return
    lanes = spare_lanes()
    store(lanes, value)
    for lane in range(count):
        target[lane] = lanes[lane]


@inlined
def exp(x: Vec) -> Vec:
    """Compute the exponential.

    Within 2 ulp. Exactly 0 below -87, which spares the slow denormal numbers; saturates above 88.
    """
    capped = where_less(88.0, x, 88.0, x)
    rounded = fma(capped, LOG2_E, ROUNDER)
    power = rounded - ROUNDER
    rest = fma(power, -LN2_LOW, fma(power, -LN2_HIGH, capped))
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, coefficient)
    return where_less(x, -87.0, 0.0, series * low_bits_as_exponent(rounded))


@inlined
def tanh(x: Vec) -> Vec:
    """Compute the hyperbolic tangent."""
    square = x * x
    series = splat(-1382 / 155925)  # near 0, where the closed form cancels
    for coefficient in (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0):
        series = fma(series, square, coefficient)
    return where_less(square, 0.125, series * x, 1.0 - 2.0 / (exp(x + x) + 1.0))


@inlined
def normal_cdf(x: Vec) -> Vec:
    """Compute the standard normal distribution function, within 2e-7, by formula 26.2.17 of Abramowitz and Stegun."""
    t = 1.0 / fma(maximum(x, 0.0 - x), 0.2316419, 1.0)
    series = splat(1.330274429)
    for coefficient in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
        series = fma(series, t, coefficient)
    tail = normal_pdf(x) * series * t
    return where_less(x, 0.0, tail, 1.0 - tail)


@inlined
def normal_pdf(x: Vec) -> Vec:
    """Compute the standard normal density."""
    return exp(x * x * -0.5) * 0.3989422804014327


@compiled
def copy(source: Pointer, source_stride: int, target: Pointer, target_stride: int, rows: int, columns: int) -> None:
    """Copy a block of a matrix."""
    for row in range(rows):
        for at in range(0, columns, LANES):
            values = read(source + row * source_stride + at, columns - at)
            write(target + row * target_stride + at, columns - at, values)


@compiled
def transpose(
    source: Pointer, source_stride: int, target: Pointer, target_stride: int, rows: int, columns: int
) -> None:
    """target[column, row] = source[row, column]"""
    whole_rows = rows // 8 * 8
    whole_columns = columns // 8 * 8
    for row in range(0, whole_rows, 8):
        for column in range(0, whole_columns, 8):
            block = source + row * source_stride + column
            transpose_8x8(block, source_stride, target + column * target_stride + row, target_stride)
    for row in range(rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            target[column * target_stride + row] = source[row * source_stride + column]


@compiled
def clear(target: Pointer, count: int) -> None:
    """Write so many zeros."""
    for index in range(count):
        target[index] = 0.0
