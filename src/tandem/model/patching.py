"""Changed copies of a model's modules and functions. The originals stay as they are, for other threads may use them."""

import inspect
from types import CellType, FunctionType
from typing import Any

from torch import nn


def with_attributes(module: nn.Module, attributes: dict[str, Any]) -> nn.Module:
    """Make a shallow copy of a module, with some attributes replaced."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module) | attributes)
    return copy


def global_used_by(function: Any, name: str) -> Any:
    """Return the global of this name if the function inside the decorators refers to it, and otherwise None."""
    inner = inspect.unwrap(function)
    return inner.__globals__.get(name) if isinstance(inner, FunctionType) and name in inner.__code__.co_names else None


def with_globals(function: Any, replaced: dict[str, Any]) -> FunctionType:
    """Copy a function and its decorators, with some of its globals replaced."""
    names = function.__globals__
    cells = function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        inner = CellType(with_globals(wrapped, replaced))
        cells = cells and tuple(inner if cell == CellType(wrapped) else cell for cell in cells)
    else:
        names = names | replaced
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
