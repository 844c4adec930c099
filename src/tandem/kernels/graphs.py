"""CUDA graphs: a step's hundreds of kernels, recorded once and then started with one call."""

import functools
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

logger = logging.getLogger(__name__)

Step = Callable[[], None]
aten = torch.ops.aten

# Between two batches, the graphs and their cache may stay beside a trainer if they take at most this share of the GPU,
KEPT_SHARE = 0.1
KEPT_WITH_PEAK_SHARE = 0.8  # and at most this share together with the most that was ever in use

_with_collectives: "weakref.WeakSet[torch.cuda.CUDAGraph]" = weakref.WeakSet()


class Graphs:
    """Captures steps. Their graphs share memory, so a step must leave its results in tensors that were there before."""

    failed = False  # after one failed capture, this process tries no more

    def __init__(self, device: torch.device, *, collectives: bool = False) -> None:
        self.device = device
        self.collectives = collectives
        self._pool: Any = None

    def run_and_capture(self, step: Step) -> Step:
        """Run the step once, which also compiles and loads its kernels. Returns a function that runs it again."""
        if self.device.type != "cuda" or Graphs.failed:
            step()
            return step
        main, side, graph = torch.cuda.current_stream(self.device), _capture_stream(self.device), torch.cuda.CUDAGraph()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            step()
        main.wait_stream(side)
        # Other threads may go on using the GPU, as NCCL's watchdog does.
        capture = torch.cuda.graph(graph, pool=self._pool, stream=side, capture_error_mode="thread_local")
        try:
            with torch.cuda.stream(main), capture:  # a capture that fails would leave its own stream current
                step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            Graphs.failed = True
            logger.warning(
                f"Decoding runs without CUDA graphs, and so slower: a capture failed ({str(error).splitlines()[0]}). "
                "If the GPU reports more errors, set generator.cuda_graphs = false."
            )
            return step
        self._pool = graph.pool()
        if self.collectives:
            _with_collectives.add(graph)
        return graph.replay


def release_collectives() -> None:
    """Destroy the graphs that hold collectives. NCCL cannot shut down, or abort, until they are gone."""
    while _with_collectives:
        _with_collectives.pop().reset()


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. From pinned memory, that does not wait for the work that the device has queued."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


def download(values: Tensor) -> Callable[[], Tensor]:
    """Start copying a tensor to the host. Returns a function that waits for it, and not for work queued after it."""
    if not values.is_cuda:
        return lambda: values
    copy = torch.empty(values.shape, dtype=values.dtype).pin_memory().copy_(values, non_blocking=True)
    copied = torch.cuda.current_stream(values.device).record_event()

    def arrival() -> Tensor:
        copied.synchronize()
        return copy

    return arrival


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate on a GPU."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def spare_bytes() -> float:
    """How much of this process's GPU the updates so far suggest that later ones will not need."""
    if not torch.cuda.is_initialized():
        return 0
    usable = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    return min(KEPT_SHARE * usable, KEPT_WITH_PEAK_SHARE * usable - torch.cuda.max_memory_allocated())


@functools.cache
def _capture_stream(device: torch.device) -> "torch.cuda.Stream":
    """Always the same one, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def first_wait(step: Step, device: torch.device) -> str | None:
    """Run the step, and name its first operation that makes the host wait for the device. No graph can hold one."""
    with _waits_inside_operations(device) as hidden, _Watch(device.type) as watch:
        step()
    return next(iter(watch.waits + hidden), None)


@contextmanager
def _waits_inside_operations(device: torch.device) -> Iterator[list[str]]:
    """As warnings, because the setting is the whole process's, and an error could hit another thread."""
    places: list[str] = []
    if device.type != "cuda":
        yield places
        return
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode(earlier)
    places += ["one of its operations" for warning in caught or [] if "called a synchronizing" in str(warning.message)]


class _Watch(TorchDispatchMode):
    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type
        self.waits: list[str] = []

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # under inference mode, operations that are made of others arrive whole
            result = operation.decompose(*args, **kwargs or {})
        if result is not NotImplemented:
            return result
        result = operation(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        places = {tensor.device.type for tensor in tensors}
        if operation is aten.index.Tensor or operation is aten.index_put_.default:
            waits = len(places) > 1 or any(index is not None and index.dtype == torch.bool for index in args[1])
        elif operation is aten._to_copy.default or operation is aten.copy_.default:
            waits = len(places) > 1
        elif operation.namespace not in ("aten", "prim", "profiler", "c10d") or "grouped_mm" in str(operation):
            waits = True  # what an extension does is hidden, and float32 experts read their sizes on the host
        else:
            by_value = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(operation.tags)
            waits = bool(by_value) or operation is aten.lift_fresh.default  # the second is `torch.tensor(...)`
        if waits and self.device_type in places:
            self.waits.append(str(operation))
        return result
