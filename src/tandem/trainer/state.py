"""The trained weights and AdamW's moments, as a torch distributed checkpoint.

The keys are part of the checkpoint format: `weight.NAME`, `exp_avg.NAME` and `exp_avg_sq.NAME` for each parameter.
"""

import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from tandem.errors import TandemError
from tandem.trainer.optimizer import Optimizer

MOMENTS = ("exp_avg", "exp_avg_sq")


def save(model: nn.Module, optimizer: Optimizer, folder: Path) -> None:
    _transfer(dcp.save, _tensors(model, optimizer), folder, OSError)


def load(model: nn.Module, optimizer: Optimizer, folder: Path, updates_done: int) -> None:
    _transfer(dcp.load, _tensors(model, optimizer), folder, TandemError)
    optimizer.updates_done = updates_done
    for values in optimizer.adamw.state.values():
        values["step"].fill_(updates_done)


def _tensors(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    tensors = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            values = optimizer.adamw.state[weight]
            if not values:  # as the first update would make them
                values.update({moment: torch.zeros_like(weight) for moment in MOMENTS})
                values["step"] = torch.zeros((), device=weight.device)
            tensors |= {f"weight.{name}": weight.detach(), **{f"{key}.{name}": values[key] for key in MOMENTS}}
    return tensors


def _transfer(move: Callable[..., object], tensors: dict[str, Tensor], folder: Path, failure: type[Exception]) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            move(tensors, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise failure(str(cause)) from error
