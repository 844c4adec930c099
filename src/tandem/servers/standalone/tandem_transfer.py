"""The `torch.distributed` group over which the trainer, as rank 0, broadcasts weights to one server."""

import json
import os
import socket
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

JOIN_TIMEOUT = timedelta(seconds=60)
ON_NCCL_ERROR = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


def address_towards(host: str) -> str:
    """Return this machine's address as `host` sees it. Nothing is sent."""
    found = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM), key=lambda found: found[0] != socket.AF_INET)
    with socket.socket(found[0], socket.SOCK_DGRAM) as route:
        route.connect(found[4])
        return str(route.getsockname()[0])


def describe_nccl() -> dict[str, str]:
    """Name this process's NCCL `build`, which both sides must share, and its `gpu`, which they must not share."""
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        return {}
    build = ".".join(map(str, torch.cuda.nccl.version()))
    if allocator := os.environ.get("NCCL_CUMEM_ENABLE"):
        build += f" with NCCL_CUMEM_ENABLE={allocator}"
    return {"build": build, "gpu": str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)}


def form_group(store: Any, name: str, rank: int, size: int, backend: str, address: str, seconds: float) -> Any:
    """Form a process group that is separate from the default one. Its keys are where SGLang looks for them."""
    c10d: Any = dist
    for prefix in (name, f"{name}/", "cuda/" if backend == "nccl" else "cpu/"):
        store = dist.PrefixStore(prefix, store)
    if backend == "nccl":
        before = os.environ.get(ON_NCCL_ERROR)
        os.environ[ON_NCCL_ERROR] = "2"  # abort this group; by default the other side's death ends this process
        try:
            group = c10d.ProcessGroupNCCL(store, rank, size, c10d.ProcessGroupNCCL.Options())
        finally:
            del os.environ[ON_NCCL_ERROR]
            os.environ.update({} if before is None else {ON_NCCL_ERROR: before})
    else:
        options = c10d.ProcessGroupGloo._Options()
        options._devices, options._timeout = [c10d.ProcessGroupGloo.create_device(hostname=address)], JOIN_TIMEOUT
        group = c10d.ProcessGroupGloo(store, rank, size, options)
    group.set_timeout(timedelta(seconds=seconds))
    return group


def try_broadcast(group: Any, device: torch.device, seconds: float) -> None:
    """Broadcast one number, on both sides of a new group whose timeout is `seconds`. Raises RuntimeError if it is late.

    NCCL connects only then and may hang, for which the timeout of a whole model's weights is far too long.
    """
    group.set_timeout(JOIN_TIMEOUT)
    group.broadcast(torch.zeros(1, device=device), 0).wait(JOIN_TIMEOUT)
    group.set_timeout(timedelta(seconds=seconds))


class Receiver:
    """A server's end of the group."""

    def __init__(self, host: str, port: int, name: str, size: int, backend: str, seconds: float, trial: bool) -> None:
        store = dist.TCPStore(host, port, is_master=False, timeout=JOIN_TIMEOUT)
        rank = store.add("receivers", 1)  # every worker behind a URL gets the same request, so they count themselves
        self.device = torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" else torch.device("cpu")
        self.group = form_group(store, name, rank, size, backend, address_towards(host), seconds)
        if trial:
            try_broadcast(self.group, self.device, seconds)

    def receive(self, shapes: Sequence[tuple[str, Sequence[int]]], dtype: str) -> Iterator[tuple[str, Tensor]]:
        for name, shape in shapes:
            weight = torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=self.device)
            self.group.broadcast(weight, 0).wait()
            yield name, weight


class VllmWorker:
    """For `--worker-extension-cls`. `/collective_rpc` calls its methods, and passes only text."""

    def tandem_describe(self: Any) -> str:
        return json.dumps({"on_gpu": self.device.type == "cuda", "takes_adapters": bool(self.vllm_config.lora_config)})

    def tandem_describe_nccl(self: Any) -> str:
        return json.dumps(describe_nccl())

    def tandem_join(self: Any, invitation: str) -> None:
        self.tandem_receiver = Receiver(**json.loads(invitation))

    def tandem_receive(self: Any, shapes: str, dtype: str) -> None:
        self.reload_weights(weights_iterator=self.tandem_receiver.receive(json.loads(shapes), dtype))
