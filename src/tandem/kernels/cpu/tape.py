"""What a CUDA graph is to a GPU: a pass is recorded once, and then runs again without the Python around its work."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tandem.kernels.compact import Compact
from tandem.kernels.cpu.launch import Launch, listener
from tandem.kernels.cpu.memory import FLOAT, MemoryPool, taking_from

# Besides the elementwise ones, the operations whose results have a shape that no value decides.
FIXED_SHAPE = {
    *("embedding", "index_select", "index_copy_", "index", "cat", "stack", "dropout"),
    *("copy_", "zero_", "contiguous", "reshape", "to", "_to_copy", "type_as", "expand_as"),
    *("arange", "empty", "ones", "ones_like", "zeros", "zeros_like", "new_empty", "new_zeros", "new_ones", "full"),
    *("constant_pad_nd", "pad", "repeat", "unflatten", "__or__", "__and__", "masked_fill"),
    *("sort", "searchsorted", "max", "amax", "gather", "scatter", "scatter_", "concat", "flatten"),  # routers use these
}
ALWAYS_VIEWS = {"view", "transpose", "numpy_T", "squeeze", "unsqueeze", "select", "slice"}
WRITE_TO_OUT = {"add", "mul", "cat", "index_select"}  # frequent or large, so a replay spares them a temporary
READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)  # they never reach the dispatcher

_recording: ContextVar["Tape | None"] = ContextVar("recording", default=None)


def run_afresh(work: Callable[..., None], *tensors: Tensor) -> None:
    """Call `work(*tensors)`. A tape repeats the call itself, so it may depend on values. It must work in place."""
    if tape := _recording.get():
        tape.call_and_add(work, tensors)
    else:
        work(*tensors)


class Tape:
    """Runs `function` once. If there was no `obstacle`, `replay` repeats it on what its inputs hold by then.

    Tapes may share a pool. Each then overwrites the others' `result`.
    """

    def __init__(self, function: Callable[[], Tensor], pool: MemoryPool) -> None:
        self.obstacle: str | None = None
        self._pool = pool
        self._actions = list[Callable[[], Any]]()
        self._memory = dict[int, Any]()
        self.is_paused = False
        in_use = pool.blocks_in_use
        token = listener.set(self._add_launch)
        recording = _recording.set(self)
        try:
            with taking_from(pool), _Readers(self), _Operations(self):
                result = function()
        finally:
            listener.reset(token)
            _recording.reset(recording)
        self.result = self._hold(result)
        del result
        if pool.blocks_in_use > in_use:
            self.obstacle = self.obstacle or "it keeps a tensor for later"

    def replay(self) -> Tensor:
        """Repeat the recorded work, and return its result."""
        for action in self._actions:
            action()
        return self.result

    def call_and_add(self, work: Callable[..., None], tensors: tuple[Tensor, ...]) -> None:
        """Call a function, and record the call in place of all that it does."""
        self.is_paused = True
        try:
            work(*tensors)
            self._actions.append(functools.partial(work, *map(self._hold, tensors)))
        finally:
            self.is_paused = False

    def run_and_add(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """Run one of PyTorch's operations, and record it or else the obstacle to repeating it."""
        result = operation(*args, **kwargs)
        name = operation.overloadpacket.__name__
        if name in ALWAYS_VIEWS or self.is_paused:  # most operations are views, and a recording should be cheap
            return result
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        mutates = operation._schema.is_mutable and name != "detach_"
        is_view = not mutates and bool(inputs) and all(_same_memory(leaf, inputs[0]) for leaf in tree_leaves(result))
        constant = name == "lift_fresh" and self._pool.chunk_of(result) is None  # from `torch.tensor`
        by_mask = name == "index" and any(index.dtype in (torch.bool, torch.uint8) for index in inputs[1:])
        fixed = name in FIXED_SHAPE or operation is torch.ops.aten.repeat_interleave.self_int
        fixed |= name == "where" and len(args) == 3
        known = fixed or (isinstance(result, Tensor) and torch.Tag.pointwise in operation.tags)
        if is_view and not constant and (known or len(inputs) == 1):
            return result
        if by_mask or not (known or constant):
            self.obstacle = self.obstacle or f"{operation} may depend on the values of its inputs"
            return result

        args, kwargs = tree_map_only(Tensor, self._hold, (args, kwargs))
        again = functools.partial(operation, *args, **kwargs)
        if mutates:
            self._actions.append(again)
            return result
        result = tree_map_only(Tensor, self._moved_to_pool, result)
        target = tree_map_only(Tensor, self._hold, result)
        if name in WRITE_TO_OUT:
            self._actions.append(functools.partial(getattr(torch, name), *args, **kwargs, out=target))
        elif isinstance(target, Tensor):
            self._actions.append(lambda: target.copy_(again()))
        else:  # values and their indices
            self._actions.append(lambda: list(map(Tensor.copy_, target, again())))
        return result

    def _add_launch(self, launch: Launch, arguments: tuple[Any, ...]) -> None:
        if self.is_paused:
            return
        self._actions.append(launch)
        for tensor in (argument for argument in arguments if isinstance(argument, Tensor)):
            self._keep_memory(tensor)

    def _keep_memory(self, tensor: Tensor) -> Any:
        memory = self._pool.chunk_of(tensor) or tensor.untyped_storage()
        return self._memory.setdefault(id(memory), memory)

    def _hold(self, tensor: Tensor) -> Tensor:
        """The same place in memory, but leaving the pool free to lend it again once the pass is done with it."""
        memory = self._keep_memory(tensor)
        if isinstance(memory, torch.UntypedStorage):
            return tensor
        offset = (tensor.untyped_storage().data_ptr() - memory.address) // tensor.itemsize + tensor.storage_offset()
        return torch.from_numpy(memory.bytes).view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)

    def _moved_to_pool(self, tensor: Tensor) -> Tensor:
        block = self._pool.take((tensor.untyped_storage().nbytes() // FLOAT + 1,)).untyped_storage()
        return tensor.new_empty(0).set_(block, tensor.storage_offset(), tensor.shape, tensor.stride()).copy_(tensor)


def _same_memory(result: Any, source: Tensor) -> bool:
    return isinstance(result, Tensor) and result.untyped_storage() is source.untyped_storage()


class _Operations(TorchDispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Compact in types:
            return NotImplemented  # it turns into operations on the stored values, which come here in turn
        return self.tape.run_and_add(operation, args, kwargs or {})


class _Readers(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in READERS and not self.tape.is_paused:
            self.tape.obstacle = self.tape.obstacle or f"it reads a tensor with {function.__name__}"
        return function(*args, **kwargs or {})
