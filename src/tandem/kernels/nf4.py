"""NF4, the 4-bit format of QLoRA: a weight is one of 16 levels times a scale that 64 neighbours share.

The codes and scales are those of bitsandbytes. Only their layout differs: each row of a matrix is followed by its own
scales, so that a product reads one stream of memory, and ranks can divide the matrix by rows.
"""

import functools
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
BLOCK = 64  # weights that share a scale
CODES_PER_WORD = 8
AT_ONCE = {"cpu": 2**17, "cuda": 2**24}  # weights that are quantized or decoded together, which bounds the temporaries


@dataclass(frozen=True, eq=False)
class NF4:
    """A matrix in NF4, whose rows are a whole number of blocks."""

    words: Tensor  # float32 [rows, words]: two codes to a byte, the first in the high half; the scales; padding
    columns: int
    transposed: bool = False  # it stands for the transpose of what `words` holds

    @classmethod
    def of(cls, codes: Tensor, scales: Tensor, rows: int) -> Self:
        """Lay out the flat codes and scales of a matrix with so many rows."""
        parts = torch.cat([codes.view(rows, -1).view(torch.float32), scales.view(rows, -1)], dim=1)
        return cls(F.pad(parts, (0, -parts.shape[1] % 4)), 2 * codes.numel() // rows)  # rows start 16 bytes apart

    @property
    def shape(self) -> tuple[int, int]:
        """That of the matrix that it stands for."""
        return (self.columns, len(self.words)) if self.transposed else (len(self.words), self.columns)

    @property
    def T(self) -> Self:
        """The transpose, without a copy."""
        return replace(self, transposed=not self.transposed)

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Compute the whole matrix. The kernels get the same values a tile at a time."""
        first_scale = self.columns // CODES_PER_WORD
        codes = self.words[:, :first_scale].view(torch.uint8)
        scales = self.words[:, first_scale : first_scale + self.columns // BLOCK]
        matrix = self.words.new_empty(len(self.words), self.columns, dtype=dtype)
        rows = max(1, _at_once(matrix) // self.columns)
        for target, *parts in zip(matrix.split(rows), codes.split(rows), scales.split(rows), strict=True):
            target.copy_(decode_blocks(*parts).view(target.shape))
        return matrix.T if self.transposed else matrix


def encode_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize a tensor as one long row, padded to whole blocks. Returns its codes and its scales."""
    levels = _levels(torch.device("cpu"))
    midpoints = ((levels[:-1] + levels[1:]) / 2).tolist()
    codes = []
    scales = []
    for part in weight.flatten().split(_at_once(weight)):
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
    return F.embedding(codes.int(), _pairs(codes.device)).view(-1, BLOCK) * scales.reshape(-1, 1)


def _at_once(tensor: Tensor) -> int:
    return AT_ONCE["cpu" if tensor.is_cpu else "cuda"]


@functools.cache
def _levels(device: torch.device) -> Tensor:
    """Kept, because a CUDA graph cannot hold a copy from the host."""
    return torch.tensor(LEVELS, dtype=torch.float32, device=device)


@functools.cache
def _pairs(device: torch.device) -> Tensor:
    """The two levels of each byte."""
    return torch.cartesian_prod(_levels(device), _levels(device))
