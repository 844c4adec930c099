"""Runs a model's own routing code with exact arithmetic, so that a token's experts do not depend on its batch.

Routers differ in many small ways, but are made of the same few operations. Those whose bits could vary are replaced by
kernels, those that round each element once are left alone, and any other is refused.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tandem.errors import Unsupported
from tandem.kernels import Kernels
from tandem.kernels.interface import compute_type

# By name, without the underscores of an operator or of a change in place.
ALREADY_EXACT = {
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "neg", "abs", "relu", "square"),
    *("div", "truediv", "rtruediv", "rdiv", "itruediv", "idiv", "floordiv", "floor_divide", "remainder", "mod"),
    *("eq", "ne", "lt", "le", "gt", "ge", "invert", "and", "or", "clamp", "clamp_min", "clamp_max", "max", "amax"),
    *("where", "masked_fill", "gather", "scatter", "getitem", "cat", "concat", "stack", "chunk", "split", "unbind"),
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as"),
    *("to", "type", "type_as", "float", "bool", "long", "contiguous", "clone", "detach"),
    *("zeros", "zeros_like", "ones", "ones_like", "full_like", "new_zeros", "arange"),
    "get",  # a property
}


def run_exactly(kernels: Kernels, module: nn.Module, method: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """Call `method` on a module, with exact arithmetic. The modules that it calls have substitutes of their own."""
    arithmetic = _ExactArithmetic(kernels, type(module).__name__, compute_type([*inputs, *options.values()][0]))
    children = {name: _Child(child, arithmetic) for name, child in module.named_children()}
    with arithmetic:
        return method(with_attributes(module, children), *inputs, **options)


def with_attributes(module: nn.Module, attributes: dict[str, Any]) -> nn.Module:
    """A shallow copy of a module, with some attributes replaced. Other threads may be using the module itself."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module) | attributes)
    return copy


class _ExactArithmetic(TorchFunctionMode):
    def __init__(self, kernels: Kernels, owner: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.kernels = kernels
        self.owner = owner
        self.dtype = dtype

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.strip("_")
        kwargs = kwargs or {}
        if function.__name__ in ("linear", "softmax", "sigmoid", "sum", "topk"):
            return getattr(self, name)(*args, **kwargs)
        result = function(*args, **kwargs)
        is_exact = name in ALREADY_EXACT and "alpha" not in kwargs  # that multiply is fused for some elements only
        if not is_exact and _has_tensors(result):
            raise Unsupported(f"no exact kernel covers the `{name}` in its {self.owner}")
        return result

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Always in the compute type, for a server may hold the weight in no other."""
        return self.kernels.linear(x.to(self.dtype), weight, bias).to(x.dtype)

    def softmax(self, x: Tensor, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Tensor:
        return self.kernels.router_softmax(self._rows(x, dim)).view(x.shape).to(dtype or torch.float32)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self.softmax(torch.stack([x, torch.zeros_like(x)], dim=-1), -1)[..., 0].to(x.dtype)

    def sum(self, x: Tensor, dim: int | None = None, keepdim: bool = False, keepdims: bool = False) -> Tensor:
        rows = self._rows(x, dim).float()
        total = self.kernels.weighted_sum(rows[:, :, None], torch.ones_like(rows))
        return total.view(*x.shape[:-1], 1) if keepdim or keepdims else total.view(x.shape[:-1])

    def topk(self, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        """Of equal scores the first wins. PyTorch leaves that open, and picks its algorithm by the number of rows."""
        values, indices = (part.narrow(dim, 0, k) for part in x.sort(dim=dim, descending=largest, stable=True))
        return torch.return_types.topk((values.contiguous(), indices.contiguous()))

    def _rows(self, x: Tensor, dim: int | None) -> Tensor:
        if dim not in (-1, x.ndim - 1) or not x.is_floating_point():
            raise Unsupported(f"its {self.owner} reduces something else than a token's scores")
        return x.reshape(-1, x.shape[-1])


def _has_tensors(result: Any) -> bool:
    return any(isinstance(part, Tensor) for part in (result if isinstance(result, tuple | list) else [result]))


class _Child:
    """Stands for a module's child, and calls it outside the exact arithmetic, hooks and all."""

    def __init__(self, module: nn.Module, arithmetic: _ExactArithmetic) -> None:
        self._module = module
        self._arithmetic = arithmetic

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        self._arithmetic.__exit__(None, None, None)
        try:
            return self._module(*inputs, **options)
        finally:
            self._arithmetic.__enter__()
