"""Weights in each of the forms that the kernels read."""

import torch

from tandem.kernels.nf4 import NF4, encode_blocks
from tandem.kernels.quantized import FP8, MXFP4


def in_fewer_bits(weight, kind, block=128):
    """`kind` is a type or a format's name. In FP8 and MXFP4 only the shape is kept, and every finite code occurs."""
    *rows, columns = weight.shape
    generator = torch.Generator().manual_seed(columns)

    def random_bytes(low, high, count):
        return torch.randint(low, high, (*rows, count), dtype=torch.uint8, generator=generator)

    if kind == "fp8":
        codes = random_bytes(0, 127, columns) | random_bytes(0, 2, columns) << 7
        return FP8.packed(codes, torch.rand(*rows, -(-columns // block), generator=generator) / 100, block)
    if kind == "mxfp4":
        return MXFP4.packed(random_bytes(0, 256, columns // 2), random_bytes(120, 130, columns // 32), MXFP4.BLOCK)
    return NF4.of(*encode_blocks(weight), len(weight)) if kind == "nf4" else weight.to(kind)
