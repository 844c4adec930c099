"""Asks an OpenAI-compatible endpoint many questions at once, and tries again where it is busy or down."""

import asyncio
import datetime
import email.utils
import logging
import math
import os
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import httpx

from tandem.errors import InputError
from tandem.system.event_loop import EventLoopThread, gather
from tandem.system.network import is_loopback

logger = logging.getLogger(__name__)

FIRST_PAUSE = 1.0  # seconds before the first retry; each further one doubles it
LONGEST_PAUSE = 60.0  # unless the endpoint asks for more
USUAL_KEY_VARIABLE = "OPENAI_API_KEY"
REFUSALS = {401: "api_key_env", 403: "api_key_env", 404: "base_url and model", 405: "base_url"}  # and what to check
PASSING_FAULTS = (408, 409, 425, 429)  # like all from 500 up


@dataclass(frozen=True)
class Answer:
    """The endpoint's reply to one question, or why there is none."""

    text: str | None = None
    fault: str = ""
    retries: int = 0


class Endpoint:
    """A chat completions endpoint, for one batch of questions."""

    def __init__(self, base_url: str, key_variable: str | None, concurrency: int, retries: int, timeout: float) -> None:
        self._url = _chat_url(base_url)
        self._key = _read_key(key_variable)
        self._concurrency = concurrency
        self._retries = retries
        self._timeout = timeout
        self._not_before = 0.0  # Retry-After holds for all requests, not only for the one that got it
        self._given_up: list[Answer] = []  # since the last reply

    def ask(self, requests: list[dict[str, Any]]) -> list[Answer]:
        """Post each request. Raises InputError if the endpoint refuses the key, or does not know the model."""
        with closing(EventLoopThread("tandem-judge")) as loop:
            return loop.submit(self._ask_all(requests)).result()

    async def _ask_all(self, requests: list[dict[str, Any]]) -> list[Answer]:
        slots = asyncio.Semaphore(self._concurrency)

        async def ask(request: dict[str, Any]) -> Answer:
            async with slots:
                if len(self._given_up) >= self._concurrency + 1:  # it is down, and each try would take as long
                    return Answer(fault=self._given_up[-1].fault)
                return await self._ask(client, request)

        async with httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=None,
            limits=httpx.Limits(max_connections=self._concurrency),
            trust_env=not is_loopback(self._url.host),  # a proxy cannot reach this machine's loopback
        ) as client:
            return await gather(map(ask, requests))

    async def _ask(self, client: httpx.AsyncClient, request: dict[str, Any]) -> Answer:
        own_time = 0.0
        for attempt in range(self._retries + 1):
            while (wait := max(own_time, self._not_before) - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            asked_pause = None
            try:
                async with asyncio.timeout(self._timeout):
                    response = await client.post(self._url, json=request)
            except TimeoutError:
                fault = f"no reply within {self._timeout:g} seconds"
            except httpx.HTTPError as error:
                fault = f"{type(error).__name__}: {error}"
            else:
                text = _reply_in(response)
                fault = "" if text is not None else self._describe(response)
                if response.status_code in REFUSALS or response.is_redirect:
                    check = REFUSALS.get(response.status_code, "base_url")
                    raise InputError(f"The judge refuses the request ({fault}). Check its {check}.")
                if text is not None or (response.is_client_error and response.status_code not in PASSING_FAULTS):
                    self._given_up.clear()
                    return Answer(text, fault, attempt)
                asked_pause = retry_after(response.headers.get("Retry-After", ""))
            if asked_pause is None:
                own_time = time.monotonic() + min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE)
            else:
                self._pause_all(asked_pause)
        self._given_up.append(Answer(None, fault, self._retries))
        return self._given_up[-1]

    def _pause_all(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        if seconds > LONGEST_PAUSE and until > self._not_before + LONGEST_PAUSE:
            logger.warning(f"The judge asks for a pause of {seconds:.0f} seconds.")
        self._not_before = max(self._not_before, until)

    def _describe(self, response: httpx.Response) -> str:
        text = response.text.replace(self._key, "***") if self._key else response.text  # some quote the key
        return f"HTTP {response.status_code}: {text!r:.200}"


def retry_after(header: str) -> float | None:
    """The seconds that a Retry-After header asks for, as a number or as a date. None if it is neither."""
    with suppress(ValueError):
        return float(header) if 0 <= float(header) < math.inf else None
    with suppress(ValueError):
        date = email.utils.parsedate_to_datetime(header)
        return max(0.0, date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp() - time.time())
    return None


def _reply_in(response: httpx.Response) -> str | None:
    """The assistant's text, which is empty if it was cut short. None if this is no chat completion."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        choice = response.json()["choices"][0]
        text = choice["message"].get("content") or ""
        if response.is_success and isinstance(text, str):
            return "" if choice.get("finish_reason") == "length" else text
    return None


def _chat_url(base_url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        url = httpx.URL(base_url)
        if url.scheme in ("http", "https") and url.host:
            return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
    raise InputError("`base_url` must be a URL such as 'http://localhost:8000/v1'")


def _read_key(variable: str | None) -> str:
    key = os.environ.get(variable or USUAL_KEY_VARIABLE, "").strip()
    if variable and not key:  # the name is not shown, because it may be the key itself
        raise InputError("`api_key_env` names an environment variable that is not set. Put the key in that variable")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the key in {variable or USUAL_KEY_VARIABLE} has characters that no key has. Set it again")
    return key
