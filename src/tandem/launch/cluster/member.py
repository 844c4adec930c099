"""A node other than the head. It joins, reports its hardware, and runs the ranks or servers that it is given."""

import logging
import queue
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing

from tandem.errors import TandemError
from tandem.launch import control, follower, joining, watchdog
from tandem.launch.cluster.membership import Membership
from tandem.launch.cluster.servers import HostedServers
from tandem.launch.control import ControlSocket, Message
from tandem.launch.layouts import count
from tandem.ranks.failures import unpack_error
from tandem.system import interrupts, status
from tandem.system.child import Child, describe_exit

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.25


class Member:
    """Starts and ends this node's ranks or servers, as the head says."""

    def __init__(self, membership: Membership, model_digests: Mapping[str, str]) -> None:
        self.membership = membership
        self.config = membership.config
        self.rank = membership.rank
        self._model_digests = model_digests
        self._port = membership.port
        self._ranks: dict[int, Child] = {}
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def run(self) -> None:
        """Return when the run has finished, or raise the error that ended it."""
        with status.doing(f"joining the head at {self.membership.address}"):
            head = self._join()
        # A job that ignores SIGTERM here also signals the head, and the head needs every node in order to save.
        outlasts_sigterm = signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
        with closing(head), interrupts.caught(), ExitStack() as cleanup:
            if outlasts_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            servers = cleanup.enter_context(closing(HostedServers(self.config, self.rank, head)))
            threading.Thread(target=self._receive, args=(head,), name="head", daemon=True).start()
            try:
                error = self._follow_orders(head, servers, cleanup)
            except interrupts.Interrupted as signalled:
                if not self._ranks:
                    raise  # the run can wait for this node to come back
                head.send(stop=str(signalled))
                error = self._follow_orders(head, servers, cleanup)  # the head needs these ranks in order to save
            if error:
                for rank, process in self._ranks.items():
                    if (code := process.wait(0)) not in (None, 0, 1):
                        logger.warning(f"Rank {rank} {describe_exit(code, watchdog.MEMORY_ADVICE)}.")
                raise unpack_error(error, before="From the head: ")
            watchdog.reap(self._ranks.values())
        logger.warning(f"The run has finished. Its results are in {self.config.run.dir}.")

    def _join(self) -> ControlSocket:
        """Connect to the head, and try again until it accepts this node or `cluster.join_timeout` has passed."""
        membership = self.membership
        timeout = self.config.cluster.join_timeout
        deadline = time.monotonic() + timeout
        if membership.launcher:
            from tandem.launch import group

            _, self._port = group.await_port(membership.launcher, timeout)
        while True:
            try:
                with ExitStack() as undo:
                    head = undo.enter_context(closing(control.connect(membership.host, self._port)))
                    joining.introduce(
                        head, self.rank, self.rank, lambda at: membership.inspect(at, self._model_digests)
                    )
                    head.connection.settimeout(self.config.cluster.rank_timeout + control.HANDSHAKE_SECONDS)
                    if not (first := head.receive()):
                        raise ConnectionError("its run has begun without this process")
                    head.connection.settimeout(None)
                    self._inbox.put(first)
                    undo.pop_all()
                    return head
            except OSError as error:
                if time.monotonic() > deadline:
                    raise TandemError(
                        f"Node {self.rank} could not join node 0, the head, at {membership.address} within {timeout:g} "
                        f"s: {error}. Start the head, check cluster.head and the firewall, or raise "
                        "cluster.join_timeout."
                    ) from None
            time.sleep(1)

    def _receive(self, head: ControlSocket) -> None:
        while message := head.receive():
            self._inbox.put(message)
        self._inbox.put({})

    def _follow_orders(self, head: ControlSocket, servers: HostedServers, cleanup: ExitStack) -> Message | None:
        """Carry out the head's messages until its run ends. Returns the error with which it did, if any."""
        address = self.membership.address
        silence = 0.0  # added up, because a clock would also count the time for which a job is suspended
        while silence < self.config.cluster.rank_timeout:
            servers.report_ends()
            try:
                message = self._inbox.get(timeout=POLL_SECONDS)
            except queue.Empty:
                silence += POLL_SECONDS
                continue
            silence = 0
            if not message:
                raise TandemError(
                    f"The head at {address} has died, or cannot be reached. To resume, run the same command on every "
                    "node again."
                )
            if "end" in message:
                return message["end"]
            if "ranks" in message:
                self._start_ranks(message["ranks"], head.secret, cleanup)
            elif "server" in message:
                servers.carry_out(message)
        raise TandemError(
            f"Rank 0, on the head at {address}, is frozen, and has not answered for {silence:.0f} s "
            "(cluster.rank_timeout). End it, and run the same command on every node to resume."
        )

    def _start_ranks(self, number: int, secret: str, cleanup: ExitStack) -> None:
        logger.warning(f"Node {self.rank} runs {count(number, 'rank')} of the trainer. The head shows the progress.")
        for local_rank in range(number):
            rank = self.rank * number + local_rank
            try:
                own = control.connect(self.membership.host, self._port, secret)
            except OSError as error:
                raise TandemError(f"Rank {rank} cannot reach the head at {self.membership.address}: {error}") from None
            own.receive()  # the marker of the shared folder, which only nodes check
            own.send(node=self.rank, rank=rank)
            self._ranks[rank] = cleanup.enter_context(closing(follower.spawn(own.connection, rank, local_rank, secret)))
            own.release()
