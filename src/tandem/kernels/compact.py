"""Float32 weights that are stored in fewer bits: in 16, or quantized.

The exact kernels read the stored form, and widen it a tile at a time. To all other code, such as `transformers`, peft
or a user's script, it is a float32 tensor: each operation widens the one weight that it reads, for as long as it runs.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only

from tandem.kernels.quantized import Quantized

aten = torch.ops.aten
Stored = Tensor | Quantized
HALF_TYPES = (torch.bfloat16, torch.float16)
LOOKUPS = (aten.embedding.default, aten.index.Tensor, aten.index_select.default)  # they widen only what they pick
ROUNDED = "tandem_rounded"  # the attribute in which a float32 parameter may carry its copy in the compute type


@dataclass
class _Memory:
    """What a compact tensor shares with its views."""

    stored: Stored  # contiguous
    is_plain: bool = False  # it has the tensor's own type, and may be written to


class Compact(Tensor):
    """A tensor that is stored in another type. Writing to it, or asking for its address, widens it for good."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _memory: _Memory

    @staticmethod
    def __new__(cls, memory: _Memory, layout: Tensor, dtype: torch.dtype) -> "Compact":
        """`layout` has the shape and the strides by which it views the stored values."""
        tensor = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=dtype, device=raw(memory.stored).device
        )
        tensor._memory = memory
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0]
        if isinstance(first, Compact):
            result = first._without_widening(operation, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        given = dict(zip((argument.name for argument in operation._schema.arguments), args, strict=False)) | kwargs
        for argument in operation._schema.arguments:
            if argument.alias_info is not None:
                tree_map_only(Compact, Compact._plain, given.get(argument.name))
        args, kwargs = tree_map_only(Compact, Compact._values, (args, kwargs))
        return operation(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """How `Module.to` moves a weight, and how peft merges an adapter into it."""
        if not isinstance(value, Compact):
            value = value.detach().contiguous()
            value = Compact(_Memory(value, is_plain=True), _layout(value.shape), value.dtype)
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]
        self._memory = value._memory

    def data_ptr(self) -> int:
        return self._plain().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._plain().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self._values().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._values())

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = self._values()
        return (nn.Parameter(values, self.requires_grad) if self._is_parameter else values).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        memory = replace(self._memory, stored=with_raw(self._memory.stored, raw(self._memory.stored).clone()))
        copy = Compact(memory, self, self.dtype)
        return nn.Parameter(copy, self.requires_grad) if self._is_parameter else copy

    @property
    def _is_parameter(self) -> bool:
        return isinstance(self, nn.Parameter)

    def _without_widening(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """The result of an operation on this tensor that need not widen all of it, or else NotImplemented."""
        if operation.is_view and operation is not aten.view.dtype:
            parts = operation.decompose(self, *args, **kwargs)  # under inference mode, `to` and the like arrive whole
            if parts is not NotImplemented:
                return parts
            with no_dispatch():
                layouts = operation(_layout(self.shape, self), *args, **kwargs)
            with torch.inference_mode(self.is_inference()):  # a view shares its base's version counter
                return tree_map_only(Tensor, lambda layout: Compact(self._memory, layout, self.dtype), layouts)
        if operation is aten.set_.source_Tensor and args[0] is self:  # as peft does to the experts that it adapts
            return self
        if operation in LOOKUPS and isinstance(self._memory.stored, Tensor):
            return operation(self._view_of(self._memory.stored), *args, **kwargs).to(self.dtype)
        if operation is aten._to_copy.default:
            return self._moved(kwargs.get("device") or self.device, kwargs.get("dtype") or self.dtype)
        return NotImplemented

    def _moved(self, device: torch.device, dtype: torch.dtype) -> Any:
        """It stays compact. Otherwise autograd would keep each copy that autocast makes, and so a whole model."""
        memory = self._memory
        if device.type == "meta":
            return torch.empty(self.shape, dtype=dtype, device=device)
        if memory.is_plain or not dtype.is_floating_point or self.dtype not in (torch.float32, dtype):
            return NotImplemented
        return Compact(_Memory(with_raw(memory.stored, raw(memory.stored).to(device))), self, dtype)

    def _view_of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), whole.storage_offset() + self.storage_offset())

    def _values(self) -> Tensor:
        stored = self._memory.stored
        if not isinstance(stored, Quantized):
            return self._view_of(stored).to(self.dtype)
        # Only the rows that this view spans, as when code takes one expert of a stack at a time.
        first, offset = divmod(int(self.storage_offset()), stored.columns)
        last = offset + sum((size - 1) * step for size, step in zip(self.shape, self.stride(), strict=True))
        rows = stored.words.flatten(0, -2)[first : first + max(0, last) // stored.columns + 1]
        return replace(stored, words=rows).decode(self.dtype).as_strided(self.shape, self.stride(), offset)

    def _plain(self) -> Tensor:
        """Widen the stored values for good, and return them."""
        memory = self._memory
        if not memory.is_plain:
            with torch.inference_mode(False):
                old = memory.stored
                memory.stored = old.decode(self.dtype) if isinstance(old, Quantized) else old.to(self.dtype, copy=True)
            memory.is_plain = True
        return self._values()


def compact(stored: Stored) -> Tensor:
    """Return a float32 tensor with these values, without a copy if they are contiguous."""
    if isinstance(stored, Quantized):
        layout = _layout((*stored.words.shape[:-1], stored.columns))
        memory = _Memory(replace(stored, transposed=False))
        return Compact(memory, layout.mT if stored.transposed else layout, torch.float32)
    if stored.dtype not in HALF_TYPES:
        return stored
    return Compact(_Memory(stored.detach().contiguous()), _layout(stored.shape), torch.float32)


def stored(weight: Stored) -> Stored:
    """Return a weight's values as they are stored, without a copy."""
    if not isinstance(weight, Compact):
        return weight
    whole = weight._memory.stored
    if weight.dtype == torch.float32 and isinstance(whole, Tensor):
        return weight._view_of(whole)
    if weight.dtype == torch.float32 and isinstance(whole, Quantized):
        steps = (whole.columns * whole.shape[-2], whole.columns, 1)[-len(whole.shape) :]
        if weight.shape == whole.shape and weight.stride() == steps:
            return whole
        if weight.shape == whole.T.shape and weight.stride() == (*steps[:-2], 1, whole.columns):
            return whole.T
    return weight._values()


def narrowest(weight: Tensor, dtype: torch.dtype) -> Stored:
    """Return a weight's copy in the compute type `dtype` if it carries one, or else its stored values."""
    owner = weight if hasattr(weight, ROUNDED) or weight._base is None else weight._base
    rounded = getattr(owner, ROUNDED, None)
    if rounded is None or rounded.dtype != dtype:
        return stored(weight)
    offset = weight.storage_offset() - owner.storage_offset()
    return rounded if owner is weight else rounded.as_strided(weight.shape, weight.stride(), offset)


def operand(weight: Tensor, dtype: torch.dtype) -> Stored:
    """Return what a product in the compute type `dtype` should read: the narrowest form, rounded if that is wider."""
    values = narrowest(weight, dtype)
    return values if isinstance(values, Quantized) or values.itemsize <= dtype.itemsize else values.to(dtype)


def widened(weight: Stored) -> Tensor:
    """Return a weight as a plain tensor, in float32 if it was stored in fewer bits."""
    values = stored(weight)
    if isinstance(values, Quantized):
        return values.decode()
    return values.float() if values.dtype in HALF_TYPES else values


def raw(values: Stored) -> Tensor:
    """Return the tensor that holds stored values. Its rows are those of the layer's outputs."""
    return values.words if isinstance(values, Quantized) else values


def with_raw(values: Stored, tensor: Tensor) -> Stored:
    """Return stored values of the same kind that are held by another tensor: a copy, or some of the rows."""
    return replace(values, words=tensor) if isinstance(values, Quantized) else tensor


def _layout(shape: Any, like: Tensor | None = None) -> Tensor:
    """A tensor without values, on which PyTorch works out what a view is."""
    if like is None:
        return torch.empty(shape, device="meta")
    return torch.empty(0, device="meta").as_strided(shape, like.stride(), like.storage_offset())
