"""The life of a rank other than 0. As a script, it is one that rank 0 started: `PARENT_PID SOCKET RANK`."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from typing import Any

from tandem.errors import InputError, TandemError
from tandem.launch.launcher import Launcher, claim_rank
from tandem.launch.lifelines import Line, die_with_parent
from tandem.system.heavy_imports import heavy_imports
from tandem.system.interrupts import SIGNALS
from tandem.system.network import LOOPBACK

LINGER_SECONDS = 3


def follow(model: Any = None, reference_model: Any = None) -> None:
    """Join rank 0, and carry out its commands until it leaves its `Ranks`."""
    from tandem.launch import group

    claim_rank()
    launcher = Launcher.find()
    assert launcher is not None
    store, deadline = group.next_meeting(launcher), time.monotonic() + group.TIME_TO_MEET.total_seconds()
    while not store.check(["lifeline"]):  # a blocking `get` would be deaf to Ctrl-C
        if time.monotonic() > deadline:
            raise TandemError("Rank 0 did not arrive. Every rank must make the same calls to Tandem, in one order.")
        time.sleep(0.1)
    host, port, secret = json.loads(store.get("lifeline"))
    with contextlib.closing(Line(socket.create_connection((host, port)))) as line:
        line.send(rank=launcher.rank, secret=secret)
        _serve(line, launcher.rank, launcher.local_rank, store, (model, reference_model))


def _serve(line: Line, rank: int, local_rank: int, store: Any, models: tuple[Any, ...]) -> None:
    watcher = threading.Thread(target=_exit_unless_dismissed, args=(line,), daemon=True)
    with ExitStack() as stack:
        try:
            with heavy_imports():
                from tandem.launch import group
                from tandem.ranks import commands

            line.send(ready=True)
            orders = line.receive()
            if "size" not in orders:
                _obey(line, orders)
                return
            watcher.start()
            if threading.current_thread() is threading.main_thread():
                for number in SIGNALS:  # rank 0 needs this one in order to save
                    stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN) or signal.SIG_DFL)
            gpus, store = orders["gpus"], store or group.join_store(LOOPBACK, orders["port"])
            stack.enter_context(group.seated(gpus[local_rank] if gpus else None, orders["threads"]))
            stack.enter_context(
                group.member(store, rank, orders["size"], gpus=bool(gpus), one_machine=orders["one_machine"])
            )
            commands.follow(*models)
        except BaseException as error:
            _report(line, error)  # and stay, so that no other rank fails before rank 0 knows the cause
            if not watcher.ident:
                watcher.start()
        watcher.join()


def _report(line: Line, error: BaseException) -> None:
    summary = str(error) if isinstance(error, TandemError) else traceback.format_exception_only(error)[0].strip()
    details = "".join(traceback.format_exception(error)).rstrip()
    line.send(summary=summary[:10_000], traceback=details[-50_000:], is_input=isinstance(error, InputError))


def _exit_unless_dismissed(line: Line) -> None:
    while "size" in (message := line.receive()):
        pass
    _obey(line, message)


def _obey(line: Line, message: dict[str, Any]) -> None:
    if message.get("dismissed"):
        return
    # A launcher ends every rank when one exits, and rank 0 may not have printed the error yet.
    line.connection.settimeout(LINGER_SECONDS)
    while line.receive():
        pass
    os._exit(1)


def main(parent: int, descriptor: int, rank: int) -> None:
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    die_with_parent(signal.SIGKILL)  # the lifeline needs a thread to run, and this does not
    if os.getppid() == parent:
        _serve(Line(socket.socket(fileno=descriptor)), rank, rank, None, ())
    sys.stdout.flush()
    os._exit(0)  # rank 0 is waiting, and PyTorch takes a second to unload


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
