"""Runs a rank other than 0, which carries out rank 0's commands.

As a script, it is a rank that Tandem started. Its arguments are `SOCKET RANK LOCAL_RANK`.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import traceback
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from tandem.launch import joining
from tandem.launch.control import ControlSocket, connect, own_secret
from tandem.launch.launcher import Launcher, claim_rank
from tandem.ranks.failures import pack_error
from tandem.system.child import STOP_SIGNALS, Child, python_path
from tandem.system.heavy_imports import heavy_imports
from tandem.system.network import TOKEN_VARIABLE, is_loopback_address

LINGER_SECONDS = 3

_known_secret: str | None = None  # rank 0's, from an earlier call in this script


def follow(model: Any = None, reference_model: Any = None) -> None:
    """Join rank 0, and carry out its commands until it leaves its `Ranks`."""
    from tandem.launch import group

    global _known_secret
    claim_rank()
    launcher = Launcher.find()
    assert launcher is not None
    store, port = group.await_port(launcher, group.RENDEZVOUS_TIMEOUT.total_seconds())
    with contextlib.closing(connect(launcher.control_host, port, _known_secret)) as control:
        _known_secret = control.secret
        joining.introduce(control, launcher.rank, launcher.rank // launcher.local_size, launcher.inspect)
        _serve(control, launcher.rank, launcher.local_rank, store, (model, reference_model))


def spawn(connection: socket.socket, rank: int, local_rank: int, secret: str) -> Child:
    """Start a rank as a child of this process. It inherits the connection, which leads to rank 0."""
    arguments = map(str, (connection.fileno(), rank, local_rank))
    return Child(
        [sys.executable, "-P", "-m", "tandem.launch.follower", *arguments],
        pass_fds=[connection.fileno()],
        env=os.environ | {"PYTHONPATH": python_path(), TOKEN_VARIABLE: secret},
    )


def _serve(control: ControlSocket, rank: int, local_rank: int, store: Any, models: tuple[Any, ...]) -> None:
    watcher = threading.Thread(target=_exit_unless_dismissed, args=(control,), daemon=True)
    with ExitStack() as stack:
        try:
            with heavy_imports():
                from tandem.launch import group
                from tandem.ranks import commands

            control.send(ready=True)
            orders = control.receive()
            if "size" not in orders:
                _leave(control, orders)
                return
            watcher.start()
            if threading.current_thread() is threading.main_thread():
                for number in STOP_SIGNALS:  # rank 0 needs this one in order to save
                    stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN) or signal.SIG_DFL)
            gpus = orders["gpus"]
            store = store or group.join_store(orders["address"], orders["port"])
            is_beside_rank_0 = not control.own_address or is_loopback_address(control.own_address)
            address = orders["address"] if is_beside_rank_0 else control.own_address
            stack.enter_context(group.using_device(gpus[local_rank] if gpus else None, orders["threads"]))
            size = orders["size"]
            stack.enter_context(
                group.process_group(store, rank, size, control.secret, gpus=bool(gpus), address=address)
            )
            commands.follow(*models)
        except BaseException as error:
            # Report the error and stay alive, so that no other rank fails before rank 0 knows the cause.
            control.send(**pack_error(error), traceback="".join(traceback.format_exception(error)).rstrip()[-20_000:])
            if not watcher.ident:
                watcher.start()
        watcher.join()


def _exit_unless_dismissed(control: ControlSocket) -> None:
    while (message := control.receive()).keys() & {"size", "ping"}:
        if "ping" in message:
            from tandem.ranks.progress import measure

            control.send(progress=asdict(measure()))
    _leave(control, message)


def _leave(control: ControlSocket, message: dict[str, Any]) -> None:
    if message.get("dismissed"):
        return
    # A launcher ends every rank when one exits, and rank 0 may not have printed the error yet.
    control.connection.settimeout(LINGER_SECONDS)
    while control.receive():
        pass
    os._exit(1)


if __name__ == "__main__":
    descriptor, own_rank, own_local_rank = map(int, sys.argv[1:])
    _serve(ControlSocket(socket.socket(fileno=descriptor), own_secret()), own_rank, own_local_rank, None, ())
    sys.stdout.flush()
    os._exit(0)  # rank 0 is waiting, and PyTorch takes a second to unload
