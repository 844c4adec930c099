"""Starts the ranks of a trainer or a server, or joins those that the user's launcher started."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any, Self

from tandem.errors import InputError
from tandem.launch.devices import visible_devices
from tandem.launch.follower import follow
from tandem.launch.launcher import Launcher, claim_rank, fit_to_launcher
from tandem.launch.watchdog import ControlSocket, RankLost, Watchdog
from tandem.system.heavy_imports import heavy_imports
from tandem.system.network import LOOPBACK, listen, listen_for_peers
from tandem.types import DeviceAssignment

__all__ = ["Ranks", "claim_rank", "fit_to_launcher", "follow", "is_follower"]


def is_follower() -> bool:
    """Whether the user's launcher started this process as a rank other than 0."""
    launcher = Launcher.find()
    return launcher is not None and launcher.rank > 0


class Ranks:
    """Starts the other ranks from rank 0, and dismisses them at the end of its `with` block, started or not.

    If one of them fails, the block is cut short and raises that rank's error.
    """

    def __init__(self, count: int, assignment: DeviceAssignment) -> None:
        self.count = count
        self.assignment = assignment
        claim_rank()
        self._launcher = Launcher.find()
        self._watchdog: Watchdog | None = None
        self._joined = ExitStack()

    def start(self) -> None:
        """Take this rank's device and, with several ranks, form the default process group."""
        launcher = self._launcher
        gpus = self._gpu_indices()
        if launcher and launcher.size != self.count:
            raise InputError(f"The launcher started {launcher.size} processes, and this needs {self.count}.")
        if self.count > 1 and not launcher:
            self._spawn()  # first, so that they import PyTorch while this process does
        with heavy_imports():
            from tandem.launch import group

        self._joined.enter_context(group.using_device(gpus[0] if gpus else None, self.assignment.threads))
        if self.count == 1:
            return
        if launcher:
            store = self._rendezvous(launcher)
            port = None
        else:
            listener = listen(LOOPBACK)
            port = listener.getsockname()[1]
            store = group.host_store(listener, LOOPBACK)
        assert self._watchdog is not None
        for _ in self._watchdog.controls:
            self._watchdog.ready.acquire()
        one_machine = not launcher or launcher.local_size == launcher.size
        for control in self._watchdog.controls.values():
            control.send(
                size=self.count, port=port, gpus=gpus, threads=self.assignment.threads, one_machine=one_machine
            )
        self._joined.enter_context(group.process_group(store, 0, self.count, gpus=bool(gpus), one_machine=one_machine))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if self._watchdog:
                self._watchdog.leaving = True
            if error is None:
                self._dismiss()
        except BaseException as late:
            self._leave(late)
            raise
        self._leave(error)

    def _dismiss(self) -> None:
        if self._watchdog:
            from tandem.ranks import commands

            commands.dismiss()
        elif self._launcher:
            self._rendezvous(self._launcher)  # they are waiting for a start that will not come

    def _leave(self, error: BaseException | None) -> None:
        watchdog = self._watchdog
        self._watchdog = None
        cause = None
        if watchdog:
            watchdog.leaving = True
            may_be_an_echo = isinstance(error, Exception) and not isinstance(error, InputError)
            cause = watchdog.error(wait=0.5 if may_be_an_echo else 0)
            watchdog.close(abort=error is not None or cause is not None)
        if failure := error or cause:
            with suppress(RuntimeError):  # from a broken group
                self._joined.__exit__(type(failure), failure, failure.__traceback__)
        self._joined.close()
        if watchdog:
            watchdog.reap()  # only now, because with NCCL the ranks leave their group together
        if cause and not isinstance(error, InputError):
            raise cause from (None if isinstance(error, RankLost) else error)

    def _gpu_indices(self) -> list[int]:
        visible = visible_devices() if self.assignment.devices else ()
        return [visible.index(device) for device in self.assignment.devices]

    def _spawn(self) -> None:
        self._watchdog = watchdog = Watchdog()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)}
        for rank in range(1, self.count):
            ours, theirs = socket.socketpair()
            with theirs:
                arguments = map(str, (os.getpid(), theirs.fileno(), rank))
                watchdog.processes[rank] = subprocess.Popen(
                    [sys.executable, "-P", "-m", "tandem.launch.follower", *arguments],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                )
            watchdog.add(rank, ControlSocket(ours))

    def _rendezvous(self, launcher: Launcher) -> Any:
        """Accept a control socket from each of the launcher's ranks. Returns the store that they share."""
        from tandem.launch import group

        self._watchdog = watchdog = Watchdog()
        store = group.next_rendezvous(launcher)
        secret = secrets.token_hex()
        host = LOOPBACK if launcher.local_size == launcher.size else launcher.host
        with listen_for_peers(host) as listener:
            store.set("watchdog", json.dumps([host, listener.getsockname()[1], secret]))
            while len(watchdog.controls) < launcher.size - 1:
                control = ControlSocket(listener.accept()[0])
                control.connection.settimeout(30)
                greeting = control.receive()
                control.connection.settimeout(None)
                if greeting.get("secret") == secret:
                    watchdog.add(greeting["rank"], control)
                else:
                    control.close()
        return store
