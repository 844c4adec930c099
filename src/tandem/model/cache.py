"""What the layers of a model keep of earlier tokens while it generates."""

import torch
from torch import Tensor

from tandem.kernels import Kernels
from tandem.kernels.segments import FIRST_SLOT, ZERO_SLOT

Layer = tuple[int | None, int]  # a layer's index, and how often it has used the cache before in the same pass


class Cache:
    """Each attention layer's keys and values, in a row for each token, and each recurrent layer's states, in slots.

    The scheduler says who has which row and slot. A layer's part is made when the layer first asks for it.
    """

    def __init__(self, kernels: Kernels, rows: int = 1, slots: int = FIRST_SLOT) -> None:
        self.kernels = kernels
        self.rows = rows
        self.slots = slots
        self._attention: dict[Layer, list[Tensor]] = {}
        self._recurrent: dict[Layer, Tensor] = {}

    def keys_and_values(self, layer: Layer, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return a layer's [heads, rows, size] keys and values. `key` and `value` are some that are to go in."""
        if layer not in self._attention:
            parts = [self.kernels.new_cache(value, len(new), self.rows, new.shape[2]) for new in (key, value)]
            self._attention[layer] = parts
        return self._attention[layer]

    def states(self, layer: Layer, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """Return a layer's float32 states, as [slots, *shape]."""
        if layer not in self._recurrent:
            like = torch.empty(0, dtype=torch.float32, device=device)
            self._recurrent[layer] = self.kernels.new_cache(like, self.slots, *shape)
            self._recurrent[layer][ZERO_SLOT].zero_()
        return self._recurrent[layer]

    @torch.inference_mode()
    def grow_slots(self, slots: int, keep: int) -> None:
        """Enlarge the states, a layer at a time. The first `keep` slots keep their contents."""
        self.slots = slots
        for layer, old in self._recurrent.items():
            self._recurrent[layer] = self.kernels.new_cache(old, slots, *old.shape[1:])
            self._recurrent[layer][:keep] = old[:keep]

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
    def bytes_per_sequence(self) -> int:
        """The memory of one slot."""
        return sum(states.nbytes for states in self._recurrent.values()) // self.slots

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return self.rows * self.bytes_per_token + self.slots * self.bytes_per_sequence
