"""Starts the ranks of a trainer or a server, or joins those that the user's launcher started."""

import socket
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tandem.config.cluster import RANK_TIMEOUT
from tandem.errors import InputError
from tandem.launch import follower, joining, preflight
from tandem.launch.control import ControlListener, ControlSocket, own_secret
from tandem.launch.devices import visible_devices
from tandem.launch.follower import follow
from tandem.launch.launcher import Launcher, claim_rank, fit_to_launcher
from tandem.launch.watchdog import RankLost, Watchdog, reap
from tandem.system.heavy_imports import heavy_imports
from tandem.system.network import LOOPBACK, is_loopback_address, listen
from tandem.types import DeviceAssignment

if TYPE_CHECKING:
    from tandem.launch.cluster.head import Head

__all__ = ["Ranks", "claim_rank", "fit_to_launcher", "follow", "is_follower"]

# How long the ranks may make no progress while they form their group and run a first collective.
SECONDS_TO_CONNECT = 60
SECONDS_TO_CONNECT_MACHINES = 180


def is_follower() -> bool:
    """Whether the user's launcher started this process as a rank other than 0."""
    launcher = Launcher.find()
    return launcher is not None and launcher.rank > 0


class Ranks:
    """Starts the other ranks from rank 0, and dismisses them at the end of its `with` block, started or not.

    If one of them fails, the block is cut short and raises that rank's error.
    """

    def __init__(
        self,
        count: int,
        assignment: DeviceAssignment,
        timeout: float = RANK_TIMEOUT,
        head: "Head | None" = None,
        shared_folder: Path | None = None,
    ) -> None:
        """`timeout` is how long ranks may wait for another. A launcher's machines must all see `shared_folder`."""
        self.count = count
        self.assignment = assignment
        self._timeout = timeout
        self._head = head
        self._shared_folder = shared_folder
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
        if self._head:
            self._head.start(self._watchdog.add if self._watchdog else lambda *_: None)
        with heavy_imports():
            from tandem.launch import group

        self._joined.enter_context(group.using_device(gpus[0] if gpus else None, self.assignment.threads))
        if self.count == 1:
            return
        store = self._gather(launcher, self._shared_folder) if launcher else None
        watchdog = self._watchdog
        assert watchdog is not None
        watchdog.wait_until_ready(self.count)
        # Take this machine's address from the other machines' sockets, because its name may resolve to loopback here.
        addresses = (control.own_address for control in watchdog.controls.values())
        address = next((found for found in addresses if found and not is_loopback_address(found)), LOOPBACK)
        port = None
        if store is None:
            listener = listen(address)
            port = listener.getsockname()[1]
            store = group.host_store(listener)
        for control in watchdog.controls.values():
            control.send(size=self.count, address=address, port=port, gpus=gpus, threads=self.assignment.threads)
        watchdog.watch_for_hangs()
        seconds = SECONDS_TO_CONNECT if address == LOOPBACK else SECONDS_TO_CONNECT_MACHINES
        with watchdog.deadline(seconds, f"That is in their first collective. {group.NETWORK_ADVICE}"):
            joined = group.process_group(store, 0, self.count, own_secret(), gpus=bool(gpus), address=address)
            self._joined.enter_context(joined)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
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
            self._gather(self._launcher, None)  # they are waiting for a start that will not come

    def _leave(self, error: BaseException | None) -> None:
        watchdog = self._watchdog
        self._watchdog = None
        cause = None
        if watchdog:
            watchdog.leaving = True
            may_be_a_side_effect = isinstance(error, Exception) and not isinstance(error, InputError)
            cause = watchdog.error(wait=0.5 if may_be_a_side_effect else 0)
            watchdog.close(abort=error is not None or cause is not None)
        if failure := error or cause:
            with suppress(RuntimeError):  # from a broken group
                self._joined.__exit__(type(failure), failure, failure.__traceback__)
        self._joined.close()
        if watchdog:
            reap(watchdog.processes.values())  # only now, because with NCCL the ranks leave their group together
        if cause and not isinstance(error, InputError):
            raise cause from (None if isinstance(error, RankLost) else error)

    def _gpu_indices(self) -> list[int]:
        visible = visible_devices() if self.assignment.devices else ()
        return [visible.index(device) for device in self.assignment.devices]

    def _spawn(self) -> None:
        head = self._head
        self._watchdog = watchdog = Watchdog(self._timeout, head.end if head else None)
        for rank in range(1, head.ranks_per_node if head else self.count):
            ours, theirs = socket.socketpair()
            with theirs:
                watchdog.processes[rank] = follower.spawn(theirs, rank, rank, own_secret())
            watchdog.add(rank, ControlSocket(ours))

    def _gather(self, launcher: Launcher, shared_folder: Path | None) -> Any:
        """Give the watchdog a socket from each of the launcher's ranks. Returns the store that they share."""
        from tandem.launch import group

        self._watchdog = watchdog = Watchdog(self._timeout)
        peers: dict[int, joining.Peer] = {}
        absence = (
            f"Rank {{}} did not arrive within {self._timeout:g} s (cluster.rank_timeout). Every rank must make the "
            "same calls to Tandem, in one order."
        )
        with ExitStack() as stack:
            marker = None
            if shared_folder and launcher.local_size < launcher.size:
                marker = stack.enter_context(preflight.marker_in(shared_folder))
            listener = stack.enter_context(closing(ControlListener(launcher.control_host, 0, marker)))
            store = group.publish_port(launcher, listener.port)
            try:
                joining.gather(listener, peers, launcher.size, launcher.inspect(None), self._timeout, absence)
            finally:
                for rank, peer in peers.items():
                    watchdog.add(rank, peer.control, peer.name if peer.node else None)
        return store
