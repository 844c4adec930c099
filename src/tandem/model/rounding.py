"""Copies of a model's float32 matrices in the compute type. Rounding in every pass would cost more than the pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tandem.kernels import Kernels, runs_on_device
from tandem.kernels.compact import ROUNDED

LINEAR_LAYERS = (nn.Linear, Conv1D)


def multiplied_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yield the owner and the name of each weight that a product rounds to the compute type."""
    for module in model.modules():
        if type(module) in LINEAR_LAYERS:
            yield module, "weight"
        elif type(module).__name__.endswith("Experts"):
            yield from ((module, name) for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3)


class RoundedWeights:
    """Owns the rounded copies, for the engine and for the trainer. They last from their first use until `clear`."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, kernels: Kernels) -> None:
        """Stock kernels use the copies for decoding only, and plain ones leave experts to `transformers`."""
        with_experts = kernels.EXACT or runs_on_device(kernels)
        places = multiplied_weights(model) if dtype != torch.float32 else ()
        self._places = [(owner, name) for owner, name in places if with_experts or type(owner) in LINEAR_LAYERS]
        self._exact = kernels.EXACT
        # Models cast activations to the type of a weight, and the exact CPU kernels keep them in float32.
        self._replaced = () if kernels.EXACT and not runs_on_device(kernels) else LINEAR_LAYERS
        self._dtype = dtype
        self._copies: list[tuple[Any, str, Tensor]] | None = None

    @property
    def nbytes(self) -> int:
        """The memory that the copies take, or will take."""
        return sum(weight.numel() for _, _, weight in self._originals()) * self._dtype.itemsize

    @torch.inference_mode(False)
    @torch.no_grad()
    def refresh(self) -> None:
        """Round the weights as they are now. Copies that exist keep their addresses, which a CUDA graph may hold."""
        if self._copies is None:
            self._copies = [(owner, name, weight.to(self._dtype)) for owner, name, weight in self._originals()]
            return
        for owner, name, copy in self._copies:
            copy.copy_(getattr(owner, name))

    def clear(self) -> None:
        """Free the copies. Call this or `refresh` after the weights have changed."""
        self._copies = None

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Make any kernels read the copies in place of the weights, but without gradients."""
        if self._copies is None:
            self.refresh()
        copies = self._copies or []
        layers = [(owner, owner.weight, copy) for owner, _, copy in copies if type(owner) in self._replaced]
        with self._attached([place for place in copies if type(place[0]) not in self._replaced]):
            try:
                for layer, _, copy in layers:
                    layer._parameters["weight"] = copy
                yield
            finally:
                for layer, original, _ in layers:
                    layer._parameters["weight"] = original

    @contextmanager
    def training(self) -> Iterator[None]:
        """Round once for all the passes of the block. The exact kernels find each copy on its weight."""
        if not self._exact:
            yield
            return
        keep = self._copies is not None
        self.refresh()
        try:
            with self._attached(self._copies or []):
                yield
        finally:
            if not keep:
                self.clear()

    @contextmanager
    def _attached(self, copies: list[tuple[Any, str, Tensor]]) -> Iterator[None]:
        try:
            for owner, name, copy in copies:
                vars(getattr(owner, name))[ROUNDED] = copy
            yield
        finally:
            for owner, name, _ in copies:
                vars(getattr(owner, name)).pop(ROUNDED, None)

    def _originals(self) -> list[tuple[nn.Module, str, Tensor]]:
        """Not compact weights, which are narrow already, nor FSDP's, which it rounds as it gathers them."""
        found = [(owner, name, getattr(owner, name)) for owner, name in self._places]
        return [
            (owner, name, weight)
            for owner, name, weight in found
            if type(weight) is nn.Parameter and weight.itemsize > self._dtype.itemsize
        ]
