"""The sockets over which rank 0 directs and watches other ranks and nodes, beside the process group."""

import contextlib
import hmac
import json
import secrets
import socket
import threading
from collections.abc import Callable
from typing import Any

from tandem.system.network import listen_for_peers

KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}  # 30 s in all
HANDSHAKE_SECONDS = 30

Message = dict[str, Any]


class WrongSecret(Exception):
    """The two ends of a connection do not have the same secret."""


class ControlSocket:
    """One end of a socket that carries JSON objects. Over TCP, it breaks if the other machine is lost."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._reader = connection.makefile("rb")
        self._sending = threading.Lock()
        self.own_address = self.peer_address = ""  # on one machine there are none
        if connection.family != socket.AF_UNIX:
            self.own_address = connection.getsockname()[0].removeprefix("::ffff:")
            self.peer_address = connection.getpeername()[0].removeprefix("::ffff:")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in KEEP_ALIVE.items():
                if hasattr(socket, option):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def send(self, **message: Any) -> None:
        """Send a message, unless the other end has gone."""
        with self._sending, contextlib.suppress(OSError):
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Message:
        """Wait for a message. It is empty if the other end has gone."""
        try:
            return dict(json.loads(self._reader.readline(2**20)))
        except (OSError, TypeError, ValueError, RecursionError):
            return {}

    def close(self) -> None:
        """End the connection, which wakes a thread that waits on it."""
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self.release()

    def release(self) -> None:
        """Close this process's descriptor, and leave the connection to a child that has inherited it."""
        self._reader.close()
        self.connection.close()


class ControlListener:
    """Accepts control sockets from those who know a secret. Each end proves that it does, and neither sends it."""

    def __init__(self, host: str, secret: str, admit: Callable[[ControlSocket, Message], None]) -> None:
        """`admit` is called with each socket and its first message, on a thread of that socket's own."""
        self._listener = listen_for_peers(host)
        self._secret = secret
        self._admit = admit
        self.port: int = self._listener.getsockname()[1]
        self.last_refused: str | None = None  # the address of one who had another secret
        threading.Thread(target=self._accept, name="control listener", daemon=True).start()

    def close(self) -> None:
        """Accept no more. The sockets that were admitted stay open."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with contextlib.suppress(OSError):
                threading.Thread(target=self._greet, args=(self._listener.accept()[0],), daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        try:
            control = ControlSocket(connection)
        except OSError:  # it has hung up already
            connection.close()
            return
        connection.settimeout(HANDSHAKE_SECONDS)
        challenge = secrets.token_hex()
        control.send(challenge=challenge)
        answer = control.receive()
        context = [self.port, challenge, str(answer.get("challenge"))]
        if _is_proof(answer.get("proof"), self._secret, "caller", context):
            control.send(proof=_proof(self._secret, "listener", context))
            if greeting := control.receive():
                connection.settimeout(None)
                self._admit(control, greeting)
                return
        elif answer:
            self.last_refused = control.peer_address
            control.send(proof=None)
        control.close()


def connect(host: str, port: int, secret: str, **greeting: Any) -> ControlSocket:
    """Open a socket to a `ControlListener`, and send the first message. Raises OSError or WrongSecret."""
    with contextlib.ExitStack() as undo:
        control = ControlSocket(socket.create_connection((host, port), HANDSHAKE_SECONDS))
        undo.callback(control.close)
        challenge = secrets.token_hex()
        context = [port, str(control.receive().get("challenge")), challenge]
        control.send(challenge=challenge, proof=_proof(secret, "caller", context))
        answer = control.receive()
        if not answer:
            raise ConnectionError("it hung up")
        if not _is_proof(answer.get("proof"), secret, "listener", context):
            raise WrongSecret
        control.connection.settimeout(None)
        control.send(**greeting)
        undo.pop_all()
        return control


def _proof(secret: str, role: str, context: list[Any]) -> str:
    """The role and the port are part of it, so that it cannot be sent back, or relayed from another port."""
    return hmac.new(secret.encode(), json.dumps([role, *context]).encode(), "sha256").hexdigest()


def _is_proof(offered: object, secret: str, role: str, context: list[Any]) -> bool:
    return hmac.compare_digest(ascii(offered), ascii(_proof(secret, role, context)))
