"""The sockets over which rank 0 directs and watches other ranks and nodes, beside the process group."""

import contextlib
import functools
import hmac
import json
import os
import queue
import secrets
import socket
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from tandem.errors import InputError
from tandem.launch.preflight import appears
from tandem.system.network import TOKEN_VARIABLE, given_token, join_address, listen_for_peers

KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}  # 30 s in all
HANDSHAKE_SECONDS = 30
SECRET_FILE = ".tandem-secret-"

Message = dict[str, Any]


def own_secret() -> str:
    """Return the secret that others need to join this process: the user's token, or else a random one."""
    return given_token() or _made_up_secret()


class ControlSocket:
    """One end of a socket that carries JSON objects. Over TCP, it breaks if the other machine is lost."""

    def __init__(self, connection: socket.socket, secret: str = "") -> None:
        self.connection = connection
        self.secret = secret  # that both ends know
        self.closed_at: float | None = None  # when `receive` found that the other end had gone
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
            self.closed_at = self.closed_at or time.monotonic()
            return {}

    def has_hung_up(self) -> bool:
        """Whether the other end has gone, and left nothing more to read. It does not wait."""
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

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
    """Accepts control sockets from those who know `own_secret`. Each end proves that it does, and neither sends it.

    Without a token, callers read the secret from a file that only this user can open. It lies beside the `marker`,
    which is a file for them to look for, or else among the temporary files.
    """

    def __init__(self, host: str, port: int, marker: str | None) -> None:
        self._listener = listen_for_peers(host, port)
        self._secret = own_secret()
        self._secret_file = None
        if not given_token():
            descriptor, self._secret_file = tempfile.mkstemp(prefix=SECRET_FILE, dir=marker and Path(marker).parent)
            with os.fdopen(descriptor, "w") as file:
                file.write(self._secret)
        self.port: int = self._listener.getsockname()[1]
        self.marker = marker
        self.arrivals: queue.SimpleQueue[tuple[ControlSocket, Message]] = queue.SimpleQueue()  # with their greetings
        self.last_refused: str | None = None  # the address of the last caller that had the wrong secret
        self.is_closed = False
        threading.Thread(target=self._accept, name="control listener", daemon=True).start()

    def close(self) -> None:
        """Accept no more. The sockets that were taken from `arrivals` stay open."""
        self.is_closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        if self._secret_file:
            Path(self._secret_file).unlink(missing_ok=True)
        with contextlib.suppress(queue.Empty):
            while True:
                self.arrivals.get_nowait()[0].close()

    def _accept(self) -> None:
        while not self.is_closed:
            with contextlib.suppress(OSError):
                control = ControlSocket(self._listener.accept()[0], self._secret)
                threading.Thread(target=self._greet, args=(control,), daemon=True).start()

    def _greet(self, control: ControlSocket) -> None:
        control.connection.settimeout(HANDSHAKE_SECONDS)
        challenge = secrets.token_hex()
        control.send(challenge=challenge, secret_file=self._secret_file)
        answer = control.receive()
        context = [self.port, challenge, str(answer.get("challenge"))]
        if _is_proof(answer.get("proof"), self._secret, "caller", context):
            control.connection.settimeout(None)
            control.send(proof=_proof(self._secret, "listener", context))
            control.send(marker=self.marker)
            if (greeting := control.receive()) and not self.is_closed:
                self.arrivals.put((control, greeting))
                return
        elif answer:
            self.last_refused = control.peer_address
            control.send(proof=None)
        control.close()


def connect(host: str, port: int, secret: str | None = None) -> ControlSocket:
    """Open a socket to a `ControlListener`, with its secret if that is known already. Raises OSError or InputError."""
    with contextlib.ExitStack() as undo:
        control = ControlSocket(socket.create_connection((host, port), HANDSHAKE_SECONDS))
        undo.callback(control.close)
        opening = control.receive()
        control.secret = secret or _secret_in(opening.get("secret_file")) or own_secret()
        challenge = secrets.token_hex()
        context = [port, str(opening.get("challenge")), challenge]
        control.send(challenge=challenge, proof=_proof(control.secret, "caller", context))
        answer = control.receive()
        if not answer:
            raise ConnectionError("it hung up")
        if not _is_proof(answer.get("proof"), control.secret, "listener", context):
            raise InputError(
                f"Node 0, at {join_address(host, port)}, has another token. Set {TOKEN_VARIABLE} to the same secret on "
                "every machine, such as the output of `openssl rand -hex 32`."
            )
        control.connection.settimeout(None)
        undo.pop_all()
        return control


@functools.cache
def _made_up_secret() -> str:
    return secrets.token_hex()


def _secret_in(name: object) -> str | None:
    """Read the secret file that a listener names. It is trusted only if this user owns it and no other can read it."""
    file = Path(str(name))
    with contextlib.suppress(OSError, ValueError):
        if file.name.startswith(SECRET_FILE) and appears(file):
            status = file.lstat()
            if status.st_uid == os.getuid() and status.st_mode & 0o077 == 0:
                return file.read_text()
    return None


def _proof(secret: str, role: str, context: list[Any]) -> str:
    """Sign a handshake. The role and the port are signed too, so a proof cannot be reflected or relayed."""
    return hmac.new(secret.encode(), json.dumps([role, *context]).encode(), "sha256").hexdigest()


def _is_proof(offered: object, secret: str, role: str, context: list[Any]) -> bool:
    return hmac.compare_digest(ascii(offered), ascii(_proof(secret, role, context)))
