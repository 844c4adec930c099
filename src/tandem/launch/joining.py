"""Lets a cluster's nodes, or a launcher's ranks, connect to rank 0 and report on their machines."""

import contextlib
import queue
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

from tandem.errors import InputError, TandemError
from tandem.launch import preflight
from tandem.launch.control import ControlListener, ControlSocket, Message
from tandem.launch.preflight import NodeReport
from tandem.ranks.failures import pack_error
from tandem.system.network import TOKEN_VARIABLE

SECONDS_FOR_LATECOMERS = 30  # after a fault is found, so that machines which are just starting hear of it too


@dataclass(eq=False)
class Peer:
    """A node or a rank that has joined, for as long as its connection lasts."""

    control: ControlSocket
    node: int
    report: NodeReport

    @classmethod
    def of(cls, control: ControlSocket, greeting: Message) -> "Peer":
        """Make a peer from the message that `introduce` sent."""
        return cls(control, greeting["node"], NodeReport(**greeting["report"]))

    @property
    def name(self) -> str:
        """The number, name and address of its machine."""
        return f"node {self.node} ({self.report.hostname}, {self.control.peer_address})"


def introduce(control: ControlSocket, number: int, node: int, inspect: Callable[[str | None], NodeReport]) -> None:
    """Tell rank 0 which of its peers this is, and report on this machine. `inspect` gets the marker to look for."""
    control.send(number=number, node=node, report=asdict(inspect(control.receive().get("marker"))))


def gather(
    listener: ControlListener, peers: dict[int, Peer], size: int, own: NodeReport, timeout: float, absence: str
) -> None:
    """Fill `peers` with those numbered from 1 to `size - 1`. Raises an error if any is late or differs from `own`.

    `absence` is the message for those that are late, with `{}` for their numbers.
    """
    deadline = time.monotonic() + timeout
    clashes: list[str] = []
    while True:
        present = {number: peer for number, peer in sorted(peers.items()) if not peer.control.has_hung_up()}
        missing = [str(number) for number in range(1, size) if number not in present]
        found = clashes + preflight.faults({own.head_name: own} | {peer.name: peer.report for peer in present.values()})
        if found:
            deadline = min(deadline, time.monotonic() + SECONDS_FOR_LATECOMERS)
        if not missing or time.monotonic() > deadline:
            break
        with contextlib.suppress(queue.Empty):
            control, greeting = listener.arrivals.get(timeout=min(timeout, 1))
            peer = Peer.of(control, greeting)
            if (earlier := peers.get(greeting["number"])) and not earlier.control.has_hung_up():
                clashes.append(f"{earlier.name} and {peer.name} have the same cluster.node_rank. Give each its own.")
                reject(control, InputError(clashes[-1]))
            else:
                peers[greeting["number"]] = peer
    late = [absence.format(", ".join(missing))] if missing else []
    if late and listener.last_refused:
        late[0] += f" A caller at {listener.last_refused} was refused, as it has another {TOKEN_VARIABLE}."
    if found:
        raise preflight.refusal(found + late)
    if late:
        raise TandemError(late[0])


def reject(control: ControlSocket, error: TandemError) -> None:
    """Send a node the error that keeps it out of the run, and close its connection."""
    control.send(end=pack_error(error))
    control.close()
