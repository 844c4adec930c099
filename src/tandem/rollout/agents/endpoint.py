"""An OpenAI-compatible chat endpoint on loopback, at which each episode has a URL and a key of its own."""

import asyncio
import hashlib
import json
import logging
import resource
import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tandem.errors import InputError, Skip
from tandem.rollout.agents.chat_request import MODEL, OTHER_API, ChatRequest
from tandem.rollout.agents.messages import with_json_arguments
from tandem.rollout.agents.trajectory import ChatTooLong, ChatTurn, EpisodeOver, Trajectory, reply_of
from tandem.system import network
from tandem.system.event_loop import gather

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 2**22
MAX_BODY_BYTES_WITH_IMAGES = 2**28


@dataclass
class _Registration:
    trajectory: Trajectory
    key: str = field(default_factory=lambda: secrets.token_hex(16))
    answers: dict[bytes, "asyncio.Future[list[ChatTurn | None]]"] = field(default_factory=dict)  # the last, by request


class Endpoint:
    """The HTTP server. It has a thread of its own, so an agent may even block while it waits for an answer."""

    def __init__(self) -> None:
        with suppress(ValueError, OSError):  # each episode takes two sockets, and the usual limit is 1,024
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        listener = network.listen(network.LOOPBACK)
        self._url = network.url_of(network.LOOPBACK, listener.getsockname()[1])
        self._episodes: dict[str, _Registration] = {}
        self._overridden: set[str] = set()
        routes = [
            Route("/{episode}/v1/chat/completions", self._respond, methods=["POST"]),
            Route("/{episode}/v1/models", self._respond),
            Route("/{path:path}", lambda _: _error(404, OTHER_API), methods=["GET", "POST"]),
        ]
        settings = uvicorn.Config(
            Starlette(routes=routes), log_level="critical", lifespan="off", ws="none", timeout_keep_alive=600
        )
        self._server = uvicorn.Server(settings)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="endpoint", daemon=True)
        self._thread.start()

    def register(self, trajectory: Trajectory) -> tuple[str, str]:
        """Serve an episode, if it is not served yet. Returns its base URL and its key."""
        registration = self._episodes.setdefault(str(id(trajectory)), _Registration(trajectory))
        return f"{self._url}/{id(trajectory)}/v1", registration.key

    def unregister(self, trajectory: Trajectory) -> None:
        """Stop serving an episode."""
        self._episodes.pop(str(id(trajectory)), None)

    def close(self) -> None:
        """Stop the server."""
        self._server.should_exit = self._server.force_exit = True
        self._thread.join(2)

    async def _respond(self, request: Request) -> Response:
        registration = self._episodes.get(request.path_params["episode"])
        given = request.headers.get("authorization", "").encode()
        if registration is None or not secrets.compare_digest(given, f"Bearer {registration.key}".encode()):
            return _error(401, "This is not the key of a running episode. Use episode.base_url and episode.api_key.")
        if request.method != "POST":
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "tandem"}
            return JSONResponse({"object": "list", "data": [model]})
        try:
            body = bytearray()
            limit = (
                MAX_BODY_BYTES_WITH_IMAGES if registration.trajectory.group.encoder.shows_images() else MAX_BODY_BYTES
            )
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    return _error(413, f"The body is larger than {limit} bytes.")
            chat = ChatRequest.model_validate_json(body)
            chat.check()
            for name in sorted(chat.overridden - self._overridden):
                self._overridden.add(name)
                logger.warning(f"The agent's requests set `{name}`, but [rollout] decides how tokens are drawn.")
            return _completion(chat, await asyncio.shield(_answer(registration, chat, body, request)))
        except ValidationError as error:
            first = error.errors()[0]
            return _error(400, f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}")
        except ChatTooLong as error:
            return _error(400, str(error), code="context_length_exceeded")
        except (InputError, EpisodeOver, Skip, ClientDisconnect) as error:
            return _error(400, str(error))
        except Exception as error:  # the generator's, which ends the batch; a retry would be of no use
            return _error(424, f"The model cannot answer: {error}")


def _answer(
    registration: _Registration, chat: ChatRequest, body: bytearray, request: Request
) -> "asyncio.Future[list[ChatTurn | None]]":
    """A request that is marked as a retry gets the first answer again. An equal body alone may ask for a new sample."""
    idempotency_key = request.headers.get("idempotency-key", "")
    key = hashlib.sha256(idempotency_key.encode() + b"\n" + body).digest()
    is_retry = idempotency_key or request.headers.get("x-stainless-retry-count", "0") != "0"
    if not is_retry or key not in registration.answers:
        tools = None if chat.tool_choice == "none" else chat.tools
        stop = (chat.stop,) if isinstance(chat.stop, str) else tuple(chat.stop or ())
        limit = chat.max_completion_tokens or chat.max_tokens
        asked = chat.messages, tools, limit, stop, chat.template_args
        turns = (registration.trajectory.take_turn(*asked) for _ in range(chat.n or 1))
        registration.answers[key] = asyncio.ensure_future(gather(turns))
    return registration.answers[key]


def _completion(chat: ChatRequest, turns: list[ChatTurn | None]) -> Response:
    """Nothing in it comes from a clock or from chance, because an agent might put it into a prompt."""
    sampled = [turn for turn in turns if turn]
    usage = {
        "prompt_tokens": len(sampled[0].context) if sampled else 0,
        "completion_tokens": sum(len(turn.sampled.ids) for turn in sampled),
    }
    usage["total_tokens"] = sum(usage.values())
    head = {"id": f"chatcmpl-{sampled[0].number if sampled else 0:x}", "created": 0, "model": chat.model}
    choices: list[dict[str, Any]] = []
    for index, turn in enumerate(turns):
        message = with_json_arguments(reply_of(turn))
        if chat.parallel_tool_calls is False and "tool_calls" in message:  # as vLLM does
            del message["tool_calls"][1:]
        reason = "tool_calls" if "tool_calls" in message else turn.sampled.finish_reason if turn else "length"
        choices.append({"index": index, "message": message, "finish_reason": reason})
    if not chat.stream:
        whole = head | {"object": "chat.completion", "choices": choices, "usage": usage}
        return Response(json.dumps(whole), media_type="application/json")

    chunks: list[dict[str, Any]] = []
    for choice in choices:
        delta = choice["message"]
        for place, call in enumerate(delta.get("tool_calls", [])):
            call["index"] = place
        chunks.append({"choices": [{"index": choice["index"], "delta": delta, "finish_reason": None}]})
        chunks.append({"choices": [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]})
    if (chat.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return Response("".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]), media_type="text/event-stream")


def _error(status: int, message: str, code: str | None = None) -> Response:
    error = {"message": message[:1000], "type": "invalid_request_error", "code": code}
    return Response(json.dumps({"error": error}), status, media_type="application/json")
