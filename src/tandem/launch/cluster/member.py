"""A node other than the head: it joins, reports, and runs the ranks or the servers that it is given."""

import logging
import queue
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict

from tandem.errors import InputError, TandemError
from tandem.launch import control, follower, watchdog
from tandem.launch.cluster import checks
from tandem.launch.cluster.head import PORT_KEY
from tandem.launch.cluster.membership import Membership
from tandem.launch.cluster.placement import node_counts
from tandem.launch.cluster.servers import NodeServers
from tandem.launch.control import ControlSocket, Message
from tandem.launch.layouts import count
from tandem.system import interrupts, status
from tandem.system.heavy_imports import heavy_imports
from tandem.system.network import TOKEN_VARIABLE, listen
from tandem.types import DeviceAssignment

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.25


class Member:
    """Takes part in the head's run."""

    def __init__(self, membership: Membership, model_digests: Mapping[str, str]) -> None:
        self.membership = membership
        self.config = membership.config
        self.rank = membership.rank
        self._model_digests = model_digests
        self._control_port = 0
        self._ranks: dict[int, subprocess.Popen[bytes]] = {}
        self._servers: NodeServers | None = None

    def run(self) -> None:
        """Return when the run has finished, or raise the error that ended it."""
        with status.doing(f"joining the head at {self.membership.address}"):
            head, first = self._join()
        # Whoever ignores SIGTERM for this process signals the head too, which needs every node in order to save.
        outlasts_sigterm = signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
        with closing(head), interrupts.caught(), ExitStack() as cleanup:
            if outlasts_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ending = self._obey(head, first, cleanup)
            if ending.get("end") and not ending["error"]:
                watchdog.reap(self._ranks.values())
                logger.warning(f"The run has finished. Its results are in {self.config.run.dir}.")
                return
            for rank, process in self._ranks.items():
                if process.poll() not in (None, 0, 1):
                    logger.warning(f"Rank {rank} {watchdog.fate_of(process)}.")
        if not ending:
            raise TandemError(
                f"The head at {self.membership.address} has died, or cannot be reached. To resume, run the same "
                "command on every node again."
            )
        raise (InputError if ending["is_input"] else TandemError)(f"From the head: {ending['error']}")

    def _join(self) -> tuple[ControlSocket, Message]:
        """Try until the head is there and takes this node. Returns the socket and the head's first word."""
        timeout = self.config.cluster.join_timeout
        deadline = time.monotonic() + timeout
        while True:
            try:
                return self._try_to_join()
            except control.WrongSecret:
                raise InputError(
                    f"The head at {self.membership.address} has another token. Set {TOKEN_VARIABLE} to the same secret "
                    "on every node."
                ) from None
            except (OSError, RuntimeError, ValueError) as error:
                if time.monotonic() > deadline:
                    raise TandemError(
                        f"Node {self.rank} could not join node 0, the head, at {self.membership.address} within "
                        f"{timeout:g} s: {str(error).splitlines()[0]}. Start the head, check cluster.head and the "
                        "firewall, or raise cluster.join_timeout."
                    ) from None
            time.sleep(1)

    def _try_to_join(self) -> tuple[ControlSocket, Message]:
        with heavy_imports():
            from tandem.launch import group

        membership = self.membership
        # The store's own client would wait for an absent head noisily, and deaf to Ctrl-C.
        socket.create_connection((membership.host, membership.port), 5).close()
        store = group.join_store(membership.host, membership.port, checks.COLLECTIVE_TIMEOUT)
        if not store.check([PORT_KEY]):
            raise ConnectionError("no Tandem run is there")
        self._control_port = int(store.get(PORT_KEY))
        with ExitStack() as undo:
            head = undo.enter_context(closing(self._connect()))
            head.connection.settimeout(self.config.cluster.rank_timeout + 3 * checks.COLLECTIVE_TIMEOUT.seconds)
            report = checks.report_of(self.config, self.rank, head.receive().get("marker"), self._model_digests)
            listener = listen(head.own_address)
            port = listener.getsockname()[1]
            own_store = group.host_store(listener)
            head.send(report=asdict(report), port=port)
            with suppress(RuntimeError):  # the head sees that too, and decides
                checks.add_up_in_pair(own_store, 1, head.own_address)
            first = head.receive()
            if not first or "busy" in first:
                raise ConnectionError("its run has begun without this process" if first else "it hung up")
            head.connection.settimeout(None)
            undo.pop_all()
            return head, first

    def _connect(self, **greeting: int) -> ControlSocket:
        membership = self.membership
        return control.connect(membership.host, self._control_port, membership.token, node=self.rank, **greeting)

    def _obey(self, head: ControlSocket, first: Message, cleanup: ExitStack) -> Message:
        """Carry out the head's messages. Returns the last one, which is empty if the head has gone."""
        inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        inbox.put(first)

        def receive() -> None:
            while message := head.receive():
                inbox.put(message)
            inbox.put({})

        threading.Thread(target=receive, name="head", daemon=True).start()
        try:
            return self._work(head, inbox, cleanup)
        except interrupts.Interrupted as signalled:
            if self.rank >= node_counts(self.config)[0] or not self._ranks:
                raise  # the run can wait for this node to come back
            head.send(stop=str(signalled))
            return self._work(head, inbox, cleanup)  # the head needs these ranks in order to save

    def _work(self, head: ControlSocket, inbox: "queue.SimpleQueue[Message]", cleanup: ExitStack) -> Message:
        silence = 0.0  # added up, because a clock would also count the time for which a job is suspended
        while silence < self.config.cluster.rank_timeout:
            if self._servers:
                self._servers.tend()
            try:
                message = inbox.get(timeout=POLL_SECONDS)
            except queue.Empty:
                silence += POLL_SECONDS
                continue
            silence = 0
            if not message or "end" in message:
                return message
            if "ranks" in message:
                self._start_ranks(message["ranks"], cleanup)
            elif "servers" in message:
                assignments = [DeviceAssignment(tuple(one["devices"]), one["threads"]) for one in message["servers"]]
                self._servers = cleanup.enter_context(closing(NodeServers(self.config, self.rank, assignments, head)))
        raise TandemError(
            f"Rank 0, on the head at {self.membership.address}, is frozen, and has not answered for {silence:.0f} s "
            "(cluster.rank_timeout). End it, and run the same command on every node to resume."
        )

    def _start_ranks(self, number: int, cleanup: ExitStack) -> None:
        logger.warning(f"Node {self.rank} runs {count(number, 'rank')} of the trainer. The head shows the progress.")
        for local_rank in range(number):
            rank = self.rank * number + local_rank
            try:
                own = self._connect(rank=rank)
            except (OSError, control.WrongSecret) as error:
                raise TandemError(
                    f"Rank {rank} cannot reach the head at {self.membership.address}: {error!r}"
                ) from None
            process = self._ranks[rank] = follower.spawn(own.connection, rank, local_rank)
            own.release()
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
