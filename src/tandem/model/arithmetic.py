"""Runs a model's own code with exact arithmetic: its routers, its gates, and whatever else lies between its modules.

Models differ in many small ways, but are made of the same few operations. Those whose bits could vary are replaced by
kernels, those that round each element once are left alone, and any other is refused.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tandem.errors import Unsupported
from tandem.kernels import Kernels
from tandem.kernels.interface import Elementwise, compute_type
from tandem.model.patching import with_attributes

# By name, without the underscores of an operator or of a change in place.
BROADCASTING = {"add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "div", "truediv", "itruediv"}
ALREADY_EXACT = {
    *BROADCASTING,
    *("rtruediv", "rdiv", "idiv", "floordiv", "floor_divide", "remainder", "mod", "floor", "neg", "abs", "sign"),
    *("relu", "square", "sqrt", "rsqrt", "reciprocal", "clamp", "clamp_min", "clamp_max", "clip", "dropout"),
    *("max", "amax", "min", "amin", "maximum", "minimum", "where", "masked_fill", "masked_scatter", "fill", "copy"),
    *("gather", "scatter", "getitem", "cat", "concat", "stack", "chunk", "split", "tensor_split", "unbind", "narrow"),
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "t"),
    *("expand", "expand_as", "repeat", "repeat_interleave", "pad", "roll", "flip", "index_select"),
    *("to", "type", "type_as", "float", "contiguous", "clone", "detach", "requires_grad"),
    *("zeros", "ones", "full", "empty", "tensor", "arange"),
    *("zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"),
    "get",  # a property
}
EXACT_POWERS = (2, 3, 0.5, -0.5, -1)  # PyTorch computes these by products, quotients and square roots

_active: ContextVar["_Interceptor | None"] = ContextVar("arithmetic", default=None)


@contextmanager
def not_intercepted() -> Iterator[None]:
    """Leave operations as they are, for the code of Tandem's own that a model calls."""
    interceptor = _active.get()
    if interceptor is None:
        yield
        return
    token = _active.set(None)
    interceptor.__exit__(None, None, None)
    try:
        yield
    finally:
        interceptor.__enter__()
        _active.reset(token)


def inexact_modules(model: nn.Module, run: Callable[[], Any]) -> tuple[type, ...]:
    """Find the classes of the modules whose own code needs exact arithmetic, by watching `run` call the model."""
    watcher = _Watcher()
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(watcher.enter))
            hooks.enter_context(module.register_forward_hook(watcher.leave, prepend=True))
        with watcher.intercepting():
            run()
    return tuple(watcher.found)


def _is_exact(name: str, args: Any, kwargs: Any, result: Any) -> bool:
    if name in ALREADY_EXACT:
        return "alpha" not in kwargs  # that multiply is fused for some elements only
    if name == "pow" and len(args) == 2 and not isinstance(args[1], Tensor):
        return args[1] in EXACT_POWERS
    parts = result if isinstance(result, tuple | list) else [result]
    return not any(isinstance(part, Tensor) and (part.is_floating_point() or part.is_complex()) for part in parts)


class _Interceptor(TorchFunctionMode):
    @contextmanager
    def intercepting(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            with self:
                yield
        finally:
            _active.reset(token)


class _Watcher(_Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.found: dict[type, None] = {}
        self._callers: list[nn.Module] = []

    def enter(self, module: nn.Module, *_: Any) -> None:
        self._callers.append(module)

    def leave(self, *_: Any) -> None:
        self._callers.pop()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if self._callers and not _is_exact(function.__name__.strip("_"), args, kwargs or {}, result):
            self.found[type(self._callers[-1])] = None
        return result


class ExactArithmetic(_Interceptor):
    """Replaces the operations of one call of a module. A method with the name of an operation stands for it."""

    def __init__(self, kernels: Kernels, owner: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.kernels = kernels
        self.owner = owner
        self.dtype = dtype

    @classmethod
    def run(cls, kernels: Kernels, module: nn.Module, method: Any, /, *inputs: Any, **options: Any) -> Any:
        """Call `method` on a module, with exact arithmetic. The modules that it calls have substitutes of their own."""
        children = {name: _stand_in(child) for name, child in module._modules.items() if child is not None}
        first = next(value for value in (*inputs, *options.values()) if isinstance(value, Tensor))
        with cls(kernels, type(module).__name__, compute_type(first)).intercepting():
            return method(with_attributes(module, children), *inputs, **options)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.strip("_")
        kwargs = kwargs or {}
        if function.__name__ in ("linear", "softmax", "sigmoid", "silu", "gelu", "sum", "mean", "topk"):
            return getattr(self, name)(*args, **kwargs)
        if function.__name__ in get_args(Elementwise) and len(args) == 1 and not kwargs:
            return self.kernels.elementwise(args[0].float(), name)
        # PyTorch would add up the tokens' gradients for a weight in an order that depends on the threads.
        if torch.is_grad_enabled() and len(args) == 2 and all(isinstance(part, Tensor) for part in args):
            if name in BROADCASTING:
                args = [self._for_each_row(part, torch.broadcast_shapes(args[0].shape, args[1].shape)) for part in args]
            elif name == "getitem" and args[0].requires_grad and args[0].ndim == 1 and args[1].dtype == torch.int64:
                return self.kernels.embed(args[1], args[0][:, None], None)[..., 0]
        result = function(*args, **kwargs)
        if not _is_exact(name, args, kwargs, result):
            raise Unsupported(f"no exact kernel covers the `{name}` in its {self.owner}")
        return result

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Always in the compute type, for a server may hold the weight in no other."""
        return self.kernels.linear(x.to(self.dtype), weight, bias).to(x.dtype)

    def softmax(self, x: Tensor, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Tensor:
        return self.kernels.router_softmax(self._rows(x, dim)).view(x.shape).to(dtype or torch.float32)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self.kernels.elementwise(x, "sigmoid")

    def silu(self, x: Tensor, inplace: bool = False) -> Tensor:
        return self.kernels.activate(x, "silu")

    def gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        return self.kernels.activate(x, "gelu" if approximate == "none" else "gelu_tanh")

    def sum(
        self, x: Tensor, dim: int | None = None, keepdim: bool = False, keepdims: bool = False, dtype: Any = None
    ) -> Tensor:
        """Always in float32."""
        total = self._row_sums(self._rows(x, dim).float())
        return total.view(*x.shape[:-1], 1) if keepdim or keepdims else total.view(x.shape[:-1])

    def mean(self, x: Tensor, *axes: Any, **options: Any) -> Tensor:
        return self.sum(x, *axes, **options) / x.shape[-1]

    def topk(self, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        """Of equal scores the first wins. PyTorch leaves that open, and picks its algorithm by the number of rows."""
        values, indices = (part.narrow(dim, 0, k) for part in x.sort(dim=dim, descending=largest, stable=True))
        return torch.return_types.topk((values.contiguous(), indices.contiguous()))

    def _row_sums(self, rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            return self.kernels.linear(rows, rows.new_ones(1, rows.shape[1]), None)

    def _rows(self, x: Tensor, dim: int | None) -> Tensor:
        if dim not in (-1, x.ndim - 1) or not x.is_floating_point():
            raise Unsupported(f"its {self.owner} sums over something else than the last axis")
        return x.reshape(-1, x.shape[-1])

    def _for_each_row(self, part: Tensor, shape: torch.Size) -> Tensor:
        """Broadcast an operand that all rows share as an embedding, whose gradient has a fixed order."""
        row = next((shape[axis + 1 :] for axis, size in enumerate(shape) if size > 1), None)
        if not part.requires_grad or row is None or math.prod(part.shape[: -len(row) or None]) > 1:
            return part
        first = torch.zeros(shape.numel() // row.numel(), dtype=torch.int64, device=part.device)
        one_row = part.expand(*[1] * (len(shape) - len(row)), *row).reshape(1, -1)
        return self.kernels.embed(first, one_row.float(), None).view(shape).to(part.dtype)


class RouterArithmetic(ExactArithmetic):
    """For the short rows of a router's scores. Its bits decide the experts of stored runs, so they must stay."""

    def sigmoid(self, x: Tensor) -> Tensor:
        return self.softmax(torch.stack([x, torch.zeros_like(x)], dim=-1), -1)[..., 0].to(x.dtype)

    def _row_sums(self, rows: Tensor) -> Tensor:
        return self.kernels.weighted_sum(rows[:, :, None], torch.ones_like(rows))


def _stand_in(child: nn.Module) -> Any:
    return [_stand_in(each) for each in child] if isinstance(child, nn.ModuleList) else _Child(child)


class _Child:
    """Stands for a module's child, and calls it outside the exact arithmetic, hooks and all."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        with not_intercepted():
            return self._module(*inputs, **options)
