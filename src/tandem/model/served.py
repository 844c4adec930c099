"""A model that only generates, and takes its weights from a trainer."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tandem.config.schema import Config
from tandem.errors import TandemError
from tandem.model import loading, lora
from tandem.model.policy import Policy
from tandem.model.selfcheck import choose_mode


class ServedModel:
    """With `[lora]` it has the same adapters as the trainer, unmerged."""

    def __init__(self, config: Config) -> None:
        model = loading.prepare(loading.load_model(config.model))
        if config.lora:
            model = lora.add_adapters(model, lora.peft_config(config.lora), config.run.seed)
        self.policy = Policy(model, choose_mode(model, config.model))
        self._trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """What an update must hold: the same as `Learner.weight_shapes("trained")`."""
        return {name: tuple(weight.shape) for name, weight in self._trained.items()}

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Whole tensors, copied in one at a time. An update may come in several calls."""
        for name, weight in weights:
            if name not in self._trained or self._trained[name].shape != weight.shape:
                raise TandemError(f"The model has no weight {name} of shape {tuple(weight.shape)}.")
            self._trained[name].copy_(weight)
