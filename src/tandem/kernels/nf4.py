"""NF4, the 4-bit format of QLoRA: a weight is one of 16 levels times a scale that 64 neighbours share.

The codes and scales are those of bitsandbytes. Only their layout differs.
"""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tandem.kernels.quantized import Quantized, at_once, level_pairs

LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
BLOCK = 64  # weights that share a scale


class NF4(Quantized):
    """Two codes to a byte, the first in the high half, and float32 scales. A row is a whole number of blocks."""

    BITS = 4

    @classmethod
    def of(cls, codes: Tensor, scales: Tensor, rows: int) -> Self:
        """Lay out the flat codes and scales of a matrix with so many rows."""
        return cls.packed(codes.view(rows, -1), scales.view(rows, -1), BLOCK)

    def _levels(self, codes: Tensor) -> Tensor:
        return F.embedding(codes.int(), level_pairs(LEVELS, codes.device)).flatten(1)


def encode_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize a tensor as one long row, padded to whole blocks. Returns its codes and its scales."""
    levels = torch.tensor(LEVELS, dtype=torch.float32, device="cpu")
    midpoints = ((levels[:-1] + levels[1:]) / 2).tolist()
    codes = []
    scales = []
    for part in weight.flatten().split(at_once(weight)):
        blocks = F.pad(part.float(), (0, -len(part) % BLOCK)).view(-1, BLOCK)
        largest = blocks.abs().amax(1, keepdim=True)
        scaled = blocks * largest.clamp(min=1e-38).reciprocal()
        nearest = torch.zeros_like(scaled)
        above = torch.empty_like(scaled)
        for midpoint in midpoints:  # on a CPU, comparisons into floats are several times faster than `bucketize`
            nearest += torch.gt(scaled, midpoint, out=above)
        codes.append((nearest[:, ::2] * 16 + nearest[:, 1::2]).to(torch.uint8))
        scales.append(largest)
    return torch.cat(codes).flatten(), torch.cat(scales).flatten()


def decode_blocks(codes: Tensor, scales: Tensor) -> Tensor:
    """Return the float32 values of whole blocks, as [blocks, BLOCK]."""
    return F.embedding(codes.int(), level_pairs(LEVELS, codes.device)).view(-1, BLOCK) * scales.reshape(-1, 1)
