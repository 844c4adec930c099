"""Copies of a model's modules with other weights, or with none yet."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Read = Callable[[], Tensor]
WeightReader = Callable[[str], Tensor]  # a whole weight, by its parameter's name


def copy_modules(model: Any, replace: Callable[[str, nn.Parameter], nn.Parameter]) -> Any:
    """A copy of the modules, buffers and config. What was tied stays tied."""
    return copy.deepcopy(model, {id(weight): replace(name, weight) for name, weight in model.named_parameters()})


def placeholder(shape: torch.Size) -> Tensor:
    """Takes no memory. Unlike a tensor on the meta device, it lets peft make real adapters beside it."""
    return torch.full((), math.nan, dtype=torch.float32, device="cpu").expand(shape)


def lazy_parameter(weight: Tensor, read: Read | None = None) -> nn.Parameter:
    """A placeholder. `read` gives the value that it stands for."""
    lazy = nn.Parameter(placeholder(weight.shape), weight.requires_grad)
    vars(lazy)["read"] = read
    return lazy


def reader_of(weight: Tensor) -> Read | None:
    return vars(weight).get("read")


def weights_of(model: nn.Module) -> WeightReader:
    """Of a model that has not been divided, whether it is lazy or not."""
    readers = {name: reader_of(weight) or weight.detach for name, weight in model.named_parameters()}
    return lambda name: readers[name]()


def set_value(weight: Tensor, value: Tensor) -> None:
    weight.data, weight.grad = value, None
    vars(weight).pop("read", None)
