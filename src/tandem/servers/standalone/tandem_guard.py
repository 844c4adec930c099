"""ASGI middleware that demands the token on every path but /health. vLLM's own key leaves most paths open."""

import hmac
import json
import os
from typing import Any


class Guard:
    """Wraps an ASGI app, and refuses requests that lack the token or come from a web page."""

    def __init__(self, app: Any, token: str | None = None) -> None:
        self.app, self.token = app, token or os.environ.get("TANDEM_TOKEN", "").strip()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health":
            await self.app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        if self.token and not hmac.compare_digest(headers.get(b"authorization", b""), f"Bearer {self.token}".encode()):
            await _refuse(send, 401, "The token is missing or wrong.")
        elif b"origin" in headers:  # any page in the user's browser can reach loopback
            await _refuse(send, 403, "Requests from web pages are refused.")
        else:
            await self.app(scope, receive, send)


async def _refuse(send: Any, status: int, reason: str) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": json.dumps({"error": reason}).encode()})
