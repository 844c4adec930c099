"""Runs a rank other than 0, which carries out rank 0's commands.

As a script, it is a rank that Tandem started. Its arguments are `PARENT_PID SOCKET RANK LOCAL_RANK`.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from tandem.errors import InputError, TandemError
from tandem.launch import preflight
from tandem.launch.control import ControlSocket, connect
from tandem.launch.launcher import Launcher, claim_rank
from tandem.system.child import die_with_parent, python_path
from tandem.system.heavy_imports import heavy_imports
from tandem.system.interrupts import SIGNALS
from tandem.system.network import is_loopback_address

LINGER_SECONDS = 3


def follow(model: Any = None, reference_model: Any = None) -> None:
    """Join rank 0, and carry out its commands until it leaves its `Ranks`."""
    from tandem.launch import group

    claim_rank()
    launcher = Launcher.find()
    assert launcher is not None
    store = group.next_rendezvous(launcher)
    deadline = time.monotonic() + group.RENDEZVOUS_TIMEOUT.total_seconds()
    while not store.check(["watchdog"]):  # a blocking `get` would be deaf to Ctrl-C
        if time.monotonic() > deadline:
            raise TandemError("Rank 0 did not arrive. Every rank must make the same calls to Tandem, in one order.")
        time.sleep(0.1)
    host, port, secret = json.loads(store.get("watchdog"))
    greeting = {"rank": launcher.rank, "local_size": launcher.local_size, "hostname": preflight.hostname()}
    with contextlib.closing(connect(host, port, secret, **greeting)) as control:
        if "marker" in (request := control.receive()):
            control.send(**asdict(preflight.inspect_node(request["marker"], gpus_wanted=0)))
        _serve(control, launcher.rank, launcher.local_rank, store, (model, reference_model))


def spawn(connection: socket.socket, rank: int, local_rank: int) -> "subprocess.Popen[bytes]":
    """Start a rank as a child of this process. It inherits the connection, which leads to rank 0."""
    arguments = map(str, (os.getpid(), connection.fileno(), rank, local_rank))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "tandem.launch.follower", *arguments],
        env=os.environ | {"PYTHONPATH": python_path()},
        stdin=subprocess.DEVNULL,
        pass_fds=[connection.fileno()],
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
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
                _obey(control, orders)
                return
            watcher.start()
            if threading.current_thread() is threading.main_thread():
                for number in SIGNALS:  # rank 0 needs this one in order to save
                    stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN) or signal.SIG_DFL)
            gpus = orders["gpus"]
            store = store or group.join_store(orders["address"], orders["port"])
            is_beside_rank_0 = not control.own_address or is_loopback_address(control.own_address)
            address = orders["address"] if is_beside_rank_0 else control.own_address
            stack.enter_context(group.using_device(gpus[local_rank] if gpus else None, orders["threads"]))
            stack.enter_context(group.process_group(store, rank, orders["size"], gpus=bool(gpus), address=address))
            commands.follow(*models)
        except BaseException as error:
            _report(control, error)  # and stay, so that no other rank fails before rank 0 knows the cause
            if not watcher.ident:
                watcher.start()
        watcher.join()


def _report(control: ControlSocket, error: BaseException) -> None:
    summary = str(error) if isinstance(error, TandemError) else traceback.format_exception_only(error)[0].strip()
    details = "".join(traceback.format_exception(error)).rstrip()
    control.send(summary=summary[:10_000], traceback=details[-50_000:], is_input=isinstance(error, InputError))


def _exit_unless_dismissed(control: ControlSocket) -> None:
    while (message := control.receive()).keys() & {"size", "ping"}:
        if "ping" in message:
            from tandem.ranks.progress import measure

            control.send(progress=asdict(measure()))
    _obey(control, message)


def _obey(control: ControlSocket, message: dict[str, Any]) -> None:
    if message.get("dismissed"):
        return
    # A launcher ends every rank when one exits, and rank 0 may not have printed the error yet.
    control.connection.settimeout(LINGER_SECONDS)
    while control.receive():
        pass
    os._exit(1)


def main(parent: int, descriptor: int, rank: int, local_rank: int) -> None:
    """Run a rank that `spawn` started. `descriptor` is its end of the control socket."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    die_with_parent(signal.SIGKILL)  # the control socket needs a thread to run, and this does not
    if os.getppid() == parent:
        _serve(ControlSocket(socket.socket(fileno=descriptor)), rank, local_rank, None, ())
    sys.stdout.flush()
    os._exit(0)  # rank 0 is waiting, and PyTorch takes a second to unload


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
