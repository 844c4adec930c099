"""The built-in server's routes. They import no PyTorch, so they answer while the model is still loading."""

import asyncio
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from tandem.errors import OutOfMemory, TandemError
from tandem.ranks.failures import pack_error
from tandem.servers.serve import messages
from tandem.servers.serve.messages import Rejection
from tandem.servers.standalone.tandem_guard import Guard

if TYPE_CHECKING:
    from tandem.servers.serve.worker import ServerWorker

Handler = Callable[["ServerWorker", Request], Awaitable[dict[str, Any]]]


class App:
    """The HTTP side of the server. Until it is given a `worker`, it answers that the model is loading."""

    def __init__(self) -> None:
        self.worker: ServerWorker | None = None

    @contextmanager
    def listening(self, listener: socket.socket, token: str | None) -> Iterator[None]:
        """Serve for the length of the block, on a thread of its own, which leaves the caller's to the model."""
        routes = [
            self._route("GET", "/health", _health),
            self._route("GET", "/info", _info),
            self._route("POST", "/generate", _generate),
            self._route("POST", "/weights/group", _update("join_group", messages.Invitation)),
            self._route("POST", "/weights/begin", _update("begin_update", messages.Update)),
            self._route("POST", "/weights/disk", _update("load_folder", messages.FromDisk)),
            self._route("POST", "/weights/broadcast", _update("receive", messages.FromBroadcast)),
            self._route("POST", "/weights/upload", _upload),
            self._route("POST", "/weights/end", _update("end_update", messages.EndUpdate)),
        ]
        app = Guard(Starlette(routes=routes), token)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", backlog=4096))
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        try:
            yield
        finally:
            server.should_exit = server.force_exit = True

    def _route(self, method: str, path: str, handler: Handler) -> Route:
        async def respond(request: Request) -> JSONResponse:
            try:
                if self.worker is None:
                    raise Rejection(503, "The model is loading.")
                return JSONResponse(await handler(self.worker, request))
            except ValidationError as error:
                first = error.errors(include_input=False, include_url=False)[0]
                status = 400
                reason = f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}"
            except ClientDisconnect:
                status = 400
                reason = "The request broke off."
            except Rejection as rejection:
                status = rejection.status
                reason = str(rejection)
            except TandemError as error:
                # From the trainer's side, OutOfMemory would mean that its own ranks cannot save.
                return JSONResponse(pack_error(TandemError(error) if isinstance(error, OutOfMemory) else error), 422)
            return JSONResponse({"error": reason[:1000]}, status)

        return Route(path, respond, methods=[method])


async def _health(worker: "ServerWorker", request: Request) -> dict[str, Any]:
    return {"status": "ok"}


async def _info(worker: "ServerWorker", request: Request) -> dict[str, Any]:
    return worker.describe()


async def _generate(worker: "ServerWorker", request: Request) -> dict[str, Any]:
    body = await _body(request, worker.max_request_bytes)
    if body.count(b",") > worker.max_json_bytes // 2:  # the room for images is not for lists, which grow when parsed
        raise Rejection(413, f"Besides its images, the body is larger than {worker.max_json_bytes} bytes.")
    message = messages.Generate.model_validate_json(body)
    result = asyncio.ensure_future(worker.generate(message))
    hang_up = asyncio.ensure_future(request.receive())  # all that can follow the body
    await asyncio.wait([result, hang_up], return_when=asyncio.FIRST_COMPLETED)
    hang_up.cancel()
    if result.cancel():
        raise ClientDisconnect
    return result.result()


def _update(method: str, kind: type[messages.Message]) -> Handler:
    async def handle(worker: "ServerWorker", request: Request) -> dict[str, Any]:
        message = kind.model_validate_json(await _body(request, worker.max_json_bytes))
        await worker.submit(getattr(worker, method), message)
        return {}

    return handle


async def _upload(worker: "ServerWorker", request: Request) -> dict[str, Any]:
    message = messages.Update.model_validate(dict(request.query_params))
    await worker.submit(worker.load_upload, message, await _body(request, worker.max_upload_bytes))
    return {}


async def _body(request: Request, limit: int) -> bytes:
    too_large = Rejection(413, f"The body is larger than {limit} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    chunks = []
    size = 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > limit:
            raise too_large
        chunks.append(chunk)
    return b"".join(chunks)
