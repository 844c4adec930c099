"""`torch.cuda` for the pretended GPU: its properties, its memory, streams that do nothing, and graphs."""

import contextlib
import ctypes
import sys
from types import SimpleNamespace

import torch

from tests.pretended.device import CONTEXT, Device
from tests.pretended.operations import CUDA, Operations

H100 = {"multi_processor_count": 132, "memory_clock_rate": 2619000, "memory_bus_width": 5120, "is_integrated": False}


def pretend(gpu):
    """Give this process a pretended GPU, for good. Returns its `Device`."""
    device = Device(gpu)
    device.operations = Operations(device)  # its kernels last as long as it does
    device.operations.install()
    major, minor = gpu.capability
    properties = SimpleNamespace(name="Pretended GPU", total_memory=device.total, major=major, minor=minor, **H100)
    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device": 0,
        "current_stream": Stream(),
        "default_stream": Stream(),
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "get_device_capability": gpu.capability,
        "is_bf16_supported": True,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    }
    without_effect = (
        "_lazy_init", "init", "set_device", "empty_cache", "set_rng_state", "manual_seed_all", "reset_peak_memory_stats"
    )  # fmt: skip
    for name, answer in (answers | dict.fromkeys(without_effect)).items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Stream,
        stream=contextlib.nullcontext,
        device=type("device", (contextlib.nullcontext,), {}),
        synchronize=lambda *_: device.wait("synchronize"),
        memory_allocated=lambda *_: device.allocated,
        memory_reserved=lambda *_: device.allocated,
        max_memory_allocated=lambda *_: device.peak,
        mem_get_info=lambda *_: (device.total - CONTEXT - device.allocated, device.total),
        get_sync_debug_mode=lambda: int(device.warns_of_waits),
        set_sync_debug_mode=lambda mode: setattr(device, "warns_of_waits", mode not in (0, "default")),
        is_current_stream_capturing=lambda: device.is_capturing,
        CUDAGraph=lambda: Graph(device),
        graph=lambda graph, pool=None, **_: graph.capturing(pool or Pool()),
        graph_pool_handle=Pool,
    )
    torch.Tensor.pin_memory = torch.Tensor.clone
    _allow_storages(device)
    sys.modules.setdefault("bitsandbytes", None)  # peft would import it, and it would look for the real CUDA
    return device


class Stream:
    """A stream or an event. Nothing runs, so there is nothing to order."""

    def __init__(self, *_, **__):
        pass

    def record_event(self, *_):
        return self

    wait_stream = wait_event = wait = record = synchronize = query = record_event


class Pool:
    """The memory that graphs keep for their intermediate results: as much as the most demanding of them needs."""

    def __init__(self):
        self.size = 0
        self.held = None


class Graph:
    """A CUDA graph. Its capture is filed under "graph", and each replay counts the same again."""

    def __init__(self, device):
        self._device = device

    @contextlib.contextmanager
    def capturing(self, pool):
        self._pool = pool
        pool.held = None
        self._device.is_capturing = True
        try:
            with self._device.counting("graph") as self._counts:
                yield
        finally:
            self._device.is_capturing = False
        pool.size = max(pool.size, self._counts.peak - CONTEXT - self._device.allocated)
        pool.held = torch.empty(pool.size, dtype=torch.uint8, device=CUDA)

    def pool(self):
        return self._pool

    def reset(self):
        self._pool = None

    def replay(self):
        self._device.replay(self._counts)


def _allow_storages(device):
    """FSDP resizes a tensor's storage, and `deepcopy` clones it. On "cuda" a CPU build refuses both."""
    resize = torch.UntypedStorage.resize_
    clone = torch.UntypedStorage.clone

    def new(size):
        return torch.empty(size, dtype=torch.uint8, device=CUDA).untyped_storage()

    def resize_anywhere(storage, size):
        if not storage.is_cuda:
            return resize(storage, size)
        other = new(size)
        device.backend.pretended_swap(ctypes.c_void_p(storage._cdata), ctypes.c_void_p(other._cdata))
        return storage

    torch.UntypedStorage.resize_ = resize_anywhere
    torch.UntypedStorage.clone = lambda storage: new(storage.nbytes()) if storage.is_cuda else clone(storage)
