"""Forms the default process group, and leaves the process as it was afterwards."""

import atexit
import ctypes
import functools
import hmac
import ipaddress
import itertools
import os
import platform
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist

from tandem.errors import TandemError
from tandem.kernels.graphs import release_collectives
from tandem.launch.launcher import Launcher
from tandem.model.gpu_support import running_on
from tandem.ranks import channel, commands, progress
from tandem.ranks.signing import signed_pickles
from tandem.system.network import LOOPBACK, interface_of, listen_for_peers
from tandem.system.threads import threads

RENDEZVOUS_TIMEOUT = timedelta(hours=1)
NETWORK_ADVICE = (
    "Between one machine's GPUs, try NCCL_P2P_DISABLE=1, and give a container more shared memory (--shm-size). "
    "Machines must reach each other on every TCP port; if they have several networks, name the right interface in "
    "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows what NCCL tries."
)
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
_rendezvous_count = itertools.count()


def host_store(listener: socket.socket) -> dist.Store:
    """Start a TCPStore on this socket. By itself, a store would listen on every address."""
    host, port, *_ = listener.getsockname()
    host = LOOPBACK if ipaddress.ip_address(host).is_unspecified else host  # where its own client finds it
    return dist.TCPStore(
        host, port, None, True, RENDEZVOUS_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join_store(host: str, port: int) -> dist.Store:
    """Connect to the TCPStore of another process."""
    return dist.TCPStore(host, port, None, False, RENDEZVOUS_TIMEOUT)


def next_rendezvous(launcher: Launcher) -> dist.Store:
    """Return a fresh namespace in the launcher's store. Every rank must ask equally often."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"tandem/{attempt}/{next(_rendezvous_count)}", _launcher_store(launcher))


def publish_port(launcher: Launcher, port: int) -> dist.Store:
    """On rank 0: tell the launcher's other processes where to join it. Returns the namespace that they share."""
    store = next_rendezvous(launcher)
    store.set("port", str(port))
    return store


def await_port(launcher: Launcher, seconds: float) -> tuple[dist.Store, int]:
    """Wait for rank 0's `publish_port`. Anyone may write to the store, so nothing else is taken from it."""
    store = next_rendezvous(launcher)
    deadline = time.monotonic() + seconds
    while not store.check(["port"]):  # a blocking `get` would be deaf to Ctrl-C
        if time.monotonic() > deadline:
            raise TandemError("Rank 0 did not arrive. Every rank must make the same calls to Tandem, in one order.")
        time.sleep(0.1)
    return store, int(store.get("port"))


@functools.cache
def _launcher_store(launcher: Launcher) -> dist.Store:
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    if launcher.rank or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return join_store(launcher.host, launcher.port)
    try:
        return host_store(listen_for_peers(launcher.host, launcher.port))
    except OSError as error:
        raise TandemError(f"Rank 0 cannot listen on MASTER_PORT {launcher.port}: {error}. Choose another.") from None


@contextmanager
def using_device(gpu: int | None, thread_count: int | None) -> Iterator[None]:
    """Run the block on this GPU, and with this number of CPU threads.

    `gpu` counts within CUDA_VISIBLE_DEVICES, which every rank of a machine sees whole.
    """
    if gpu is not None and gpu >= torch.cuda.device_count():
        raise TandemError(
            f"The machine has GPUs, but PyTorch finds {torch.cuda.device_count()}. Install a build that suits the "
            'driver, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        )
    with nullcontext() if gpu is None else running_on(gpu), threads(thread_count):
        yield


@contextmanager
def process_group(store: dist.Store, rank: int, size: int, secret: str, *, gpus: bool, address: str) -> Iterator[None]:
    """Join the default process group for the length of the block. The other ranks reach this one at `address`.

    What they send each other is signed with the `secret`.
    Under a launcher the group lasts as long as the process, because the user's sharded model holds on to it.
    """
    if dist.is_initialized() and dist.get_world_size() != size:  # by the user's script
        raise TandemError(f"This process is in a process group already, and cannot start {size} ranks. Destroy it.")
    if not gpus:
        _keep_buffers_off_the_heap()
    with ExitStack() as undo:
        undo.enter_context(signed_pickles(hmac.digest(secret.encode(), b"pickles", "sha256")))
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # PyTorch puts the rank before every line
        # Left alone, gloo listens where the machine's own name resolves, which on Debian is 127.0.1.1.
        if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := interface_of(address)):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            undo.callback(os.environ.pop, "GLOO_SOCKET_IFNAME", None)
        try:
            with progress.working(), _naming_the_network():
                if not dist.is_initialized():
                    backend = "cpu:gloo,cuda:nccl" if gpus else "gloo"
                    keys = dist.PrefixStore("group", store)
                    dist.init_process_group(backend, store=keys, rank=rank, world_size=size, timeout=channel.PATIENCE)
                    (atexit.register if Launcher.find() else undo.callback)(_destroy)
                commands.connect()
                _count_ranks(size, gpus)
            yield
        except BaseException:
            if gpus and dist.is_initialized():
                release_collectives()
                dist.distributed_c10d._abort_process_group()  # NCCL would wait for its unfinished work
            raise


def _count_ranks(size: int, gpus: bool) -> None:
    """Run one small collective on the devices now. Otherwise NCCL would first connect once the model has loaded."""
    total = torch.ones(1, device="cuda" if gpus else "cpu")
    dist.all_reduce(total, group=None if gpus else channel.world().group)
    if int(total) != size:
        raise RuntimeError(f"a sum of ones over {size} ranks came to {float(total)}")


@contextmanager
def _naming_the_network() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TandemError(f"The ranks could not run a first collective: {error}\n{NETWORK_ADVICE}") from error


def _keep_buffers_off_the_heap() -> None:
    """Have glibc map large buffers separately. On the heap, those of collectives would undo what sharding saves."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2 * 2**20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 64 * 2**20)


def _destroy() -> None:
    if dist.is_initialized():
        release_collectives()
        dist.destroy_process_group()
