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
    """Copy a model's modules, buffers and config, with `replace` giving each weight. What was tied stays tied."""
    return copy.deepcopy(model, {id(weight): replace(name, weight) for name, weight in model.named_parameters()})


def placeholder(shape: torch.Size) -> Tensor:
    """Make a tensor that takes no memory. Unlike one on the meta device, it lets peft make real adapters beside it."""
    return torch.full((), math.nan, dtype=torch.float32, device="cpu").expand(shape)


def lazy_parameter(weight: Tensor, read: Read | None = None) -> nn.Parameter:
    """Make a placeholder in the shape of a weight. `read` loads the value that it stands for."""
    lazy = nn.Parameter(placeholder(weight.shape), weight.requires_grad)
    vars(lazy)["read"] = read
    return lazy


def reader_of(weight: Tensor) -> Read | None:
    """Return the function that loads a lazy parameter, or None for any other tensor."""
    return vars(weight).get("read")


def value_of(weight: Tensor) -> Tensor:
    """Return a parameter's value, reading it if it is lazy."""
    return (reader_of(weight) or weight.detach)()


def weights_of(model: nn.Module) -> WeightReader:
    """Return a reader of the weights of a model that has not been divided, whether they are loaded yet or not."""
    readers = {name: reader_of(weight) or weight.detach for name, weight in model.named_parameters()}
    return lambda name: readers[name]()
