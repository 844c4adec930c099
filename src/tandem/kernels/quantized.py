"""Matrices whose weights are short codes, times a scale that a block of neighbours shares: FP8, MXFP4 and NF4.

Each row's codes are followed by its own scales, so that a product reads one stream of memory, and ranks can divide
the matrix by rows.
"""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

WORD_BITS = 32
AT_ONCE = {"cpu": 2**17, "cuda": 2**24}  # weights that are quantized or decoded together, which bounds the temporaries


@dataclass(frozen=True, eq=False)
class Quantized:
    """A quantized matrix, or a stack of them, as the experts of a mixture are. Each format is a subclass."""

    BITS: ClassVar[int]  # of a code

    words: Tensor  # float32 [..., rows, words]: the codes, the scales, and padding
    columns: int
    block: int  # neighbours in a row that share a scale
    transposed: bool = False  # it stands for the transpose of what `words` holds

    @classmethod
    def packed(cls, codes: Tensor, scales: Tensor, block: int) -> Self:
        """Lay out the codes and the scales of each row."""
        codes, scales = (part.contiguous().view(torch.uint8) for part in (codes, scales))
        rows = torch.cat([codes, scales], dim=-1)
        words = F.pad(rows, (0, -rows.shape[-1] % 16)).view(torch.float32)  # rows start 16 bytes apart
        return cls(words, codes.shape[-1] * 8 // cls.BITS, block)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the tensor that it stands for."""
        *stack, rows, _ = self.words.shape
        return (*stack, self.columns, rows) if self.transposed else (*stack, rows, self.columns)

    @property
    def T(self) -> Self:
        """The transpose of each matrix, without a copy."""
        return replace(self, transposed=not self.transposed)

    mT = T

    def __getitem__(self, index: int) -> Self:
        """One matrix of a stack."""
        return replace(self, words=self.words[index])

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Compute all the values. The kernels get the same ones a tile at a time."""
        words = self.words.flatten(0, -2)
        first_scale = self.columns * self.BITS // WORD_BITS
        values = words.new_empty(len(words), self.columns, dtype=dtype)
        rows = max(1, at_once(values) // self.columns)
        for target, part in zip(values.split(rows), words.split(rows), strict=True):
            scales = self._scales(part[:, first_scale:]).repeat_interleave(self.block, 1)
            target.copy_(self._levels(part[:, :first_scale].view(torch.uint8)) * scales[:, : self.columns])
        values = values.view(*self.words.shape[:-1], self.columns)
        return values.mT if self.transposed else values

    def _levels(self, codes: Tensor) -> Tensor:
        raise NotImplementedError

    def _scales(self, words: Tensor) -> Tensor:
        return words


class FP8(Quantized):
    """Codes are floats of 8 bits (E4M3), and scales are float32. A block is a power of two, and at least 32."""

    BITS = 8

    def _levels(self, codes: Tensor) -> Tensor:
        return codes.view(torch.float8_e4m3fn).float()


class MXFP4(Quantized):
    """Codes are floats of 4 bits, the first in the low half of a byte. A scale is the exponent byte of a float32."""

    BITS = 4
    BLOCK = 32
    LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

    def _levels(self, codes: Tensor) -> Tensor:
        return F.embedding(codes.int(), level_pairs(self.LEVELS, codes.device)).flip(2).flatten(1)

    def _scales(self, words: Tensor) -> Tensor:
        return (words.view(torch.uint8).int() << 23).view(torch.float32)


def at_once(tensor: Tensor) -> int:
    """How many weights to convert together on this tensor's device."""
    return AT_ONCE["cpu" if tensor.is_cpu else "cuda"]


@functools.cache
def level_pairs(levels: tuple[float, ...], device: torch.device) -> Tensor:
    """The levels of the high and the low half of each byte. Kept, for a CUDA graph cannot hold a copy from the host."""
    table = torch.tensor(levels, dtype=torch.float32, device=device)
    return torch.cartesian_prod(table, table)
