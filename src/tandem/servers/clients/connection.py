"""HTTP to one server, with every way that it can fail sorted into a few."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import httpx

from tandem.errors import TandemError
from tandem.system.network import TOKEN_VARIABLE

PIECE_BYTES = 2**20  # each write is copied on its way to the socket, which is cheap only while it fits the cache


class ServerFailed(Exception):
    """A server is of no use for now, though another may be. The message follows the server's name."""


class Refused(ServerFailed):
    """A server that is running answered with an error status."""

    def __init__(self, path: str, status: int, text: str) -> None:
        super().__init__(f"answered {path} with status {status}: {text.strip()[:500]}")
        self.text = text
        self.status = status


class Connection:
    """Sends requests to one server. Each returns the reply's JSON, or raises ServerFailed."""

    def __init__(self, url: str, token: str | None, timeout: float, transport: Any = None) -> None:
        self.url = url.rstrip("/")
        self.token = token
        self.timeout = timeout
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=None,
            # Given a transport, httpx takes no proxy from the environment. A kept connection could close under us.
            transport=transport or httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0)),
        )

    async def get(self, path: str, timeout: float | None = None) -> Any:
        """Send a GET request."""
        return await self._send("GET", path, timeout or self.timeout)

    async def post(self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> Any:
        """Send a POST request with a JSON body."""
        return await self._send("POST", path, timeout or self.timeout, json=body or {})

    async def upload(self, path: str, body: bytes) -> Any:
        """Send a POST request with a large binary body."""

        async def pieces() -> AsyncIterator[memoryview]:
            for start in range(0, len(body), PIECE_BYTES):
                yield memoryview(body)[start : start + PIECE_BYTES]

        length = {"Content-Length": str(len(body))}
        return await self._send("POST", path, self.timeout, content=pieces(), headers=length)

    async def _send(self, method: str, path: str, timeout: float, **content: Any) -> Any:
        """The reply's JSON, or None if it has none."""
        url = self.url + path
        path = path.partition("?")[0]  # for messages
        try:
            async with asyncio.timeout(timeout):
                reply = await self._client.request(method, url, **content)
        except TimeoutError:
            raise ServerFailed(f"did not answer {path} within {timeout:g} s (see generator.timeout)") from None
        except httpx.HTTPError as error:
            raise ServerFailed(f"did not answer {path}: {str(error) or type(error).__name__}") from None
        if reply.status_code == 401:
            raise TandemError(f"The server at {self.url} refused the token. Set {TOKEN_VARIABLE} to the server's.")
        if not reply.is_success:
            text = reply.text.replace(self.token, "<token>") if self.token else reply.text
            raise Refused(path, reply.status_code, text)
        try:
            return json.loads(reply.content)
        except ValueError:
            return None
