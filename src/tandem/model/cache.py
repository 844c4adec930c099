"""What the layers of a model keep of earlier tokens while it generates."""

import torch
from torch import Tensor

from tandem.kernels import Kernels

Layer = tuple[int | None, int]  # a layer's index, and how often it has used the cache before in the same pass


class Cache:
    """Each attention layer's keys and values, in `rows` numbered rows. The scheduler says which token has which row.

    A layer's part is made when the layer first asks for it, so the sizes need not be known ahead.
    """

    def __init__(self, kernels: Kernels, rows: int = 1) -> None:
        self.kernels = kernels
        self.rows = rows
        self._attention: dict[Layer, list[Tensor]] = {}

    def keys_and_values(self, layer: Layer, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return a layer's [heads, rows, size] keys and values. `key` and `value` are some that are to go in."""
        if layer not in self._attention:
            parts = [self.kernels.new_cache(value, len(new), self.rows, new.shape[2]) for new in (key, value)]
            self._attention[layer] = parts
        return self._attention[layer]

    @torch.inference_mode()
    def grow_rows(self, rows: int, keep: int) -> None:
        """Enlarge the keys and values, a tensor at a time. The first `keep` rows keep their contents."""
        self.rows = rows
        for parts in self._attention.values():
            for index, old in enumerate(parts):
                parts[index] = self.kernels.new_cache(old, len(old), rows, old.shape[2])
                parts[index][:, :keep] = old[:, :keep]

    @property
    def bytes_per_token(self) -> int:
        """The memory of one row."""
        return sum(part.nbytes for parts in self._attention.values() for part in parts) // self.rows

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return self.rows * self.bytes_per_token
