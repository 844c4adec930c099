"""Asks an OpenAI-compatible endpoint many questions at once, and tries again where it is busy or down."""

import asyncio
import logging
import os
import re
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import httpx
import tenacity

from tandem.errors import InputError, TandemError
from tandem.system.event_loop import EventLoopThread, gather
from tandem.system.network import is_loopback

logger = logging.getLogger(__name__)

FIRST_PAUSE = 1.0  # seconds before the first retry; each further one doubles it
LONGEST_PAUSE = 60.0  # unless the endpoint asks for more
OPENAI_URL = "https://api.openai.com"
REFUSALS = {401: "api_key_env", 403: "api_key_env", 404: "base_url and model", 405: "base_url"}  # and what to check
PASSING_FAULTS = (408, 409, 425, 429)  # like all from 500 up


@dataclass(frozen=True)
class Answer:
    """The endpoint's reply to one question, or why there is none."""

    text: str | None = None
    fault: str = ""
    is_outage: bool = False  # the fault is the endpoint's and not the question's, so a retry may help


class Endpoint:
    """A chat completions endpoint, for one batch of questions."""

    def __init__(self, base_url: str, key_variable: str | None, concurrency: int, retries: int, timeout: float) -> None:
        self.retried = 0
        self._url = _chat_url(base_url)
        self._key = _read_key(key_variable, self._url)
        self._concurrency = concurrency
        self._retries = retries
        self._timeout = timeout
        self._defaults: dict[str, Any] = {"temperature": 0}
        self._not_before = 0.0  # a pause that the endpoint asks for holds for all requests
        self._given_up: list[Answer] = []  # the questions that ran out of retries since the last reply

    def ask(self, requests: list[dict[str, Any]]) -> list[Answer]:
        """Post each request. Raises TandemError if the endpoint refuses the key, the account or the model."""
        with closing(EventLoopThread("tandem-judge")) as loop:  # the caller may be on the shared loop, and block it
            return loop.submit(self._ask_all(requests)).result()

    async def _ask_all(self, requests: list[dict[str, Any]]) -> list[Answer]:
        slots = asyncio.Semaphore(self._concurrency)

        async def ask(request: dict[str, Any]) -> Answer:
            async with slots:
                if len(self._given_up) >= max(2, self._concurrency):  # it is down, and each try would take as long
                    return self._given_up[-1]
                retrying = tenacity.AsyncRetrying(
                    retry=tenacity.retry_if_result(lambda answer: answer.is_outage),
                    stop=tenacity.stop_after_attempt(self._retries + 1),
                    wait=tenacity.wait_exponential(FIRST_PAUSE, LONGEST_PAUSE),
                    retry_error_callback=lambda tries: tries.outcome and tries.outcome.result(),
                )
                answer: Answer = await retrying(self._post, client, request)
                self.retried += retrying.statistics["attempt_number"] - 1
                self._given_up = [*self._given_up, answer] if answer.is_outage else []
                return answer

        async with httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=None,
            limits=httpx.Limits(max_connections=self._concurrency),
            trust_env=not is_loopback(self._url.host),  # a proxy cannot reach this machine's loopback
        ) as client:
            return await gather(map(ask, requests))

    async def _post(self, client: httpx.AsyncClient, request: dict[str, Any]) -> Answer:
        while (pause := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        body = self._defaults | request
        try:
            async with asyncio.timeout(self._timeout):
                response = await client.post(self._url, json=body)
        except TimeoutError:
            return Answer(fault=f"no reply within {self._timeout:g} seconds", is_outage=True)
        except httpx.HTTPError as error:
            return Answer(fault=f"{type(error).__name__}: {error}", is_outage=True)
        # Reasoning models refuse a temperature, and OpenAI's have another name for max_tokens.
        if response.status_code in (400, 422):
            if "temperature" in body.keys() - request.keys() and "temperature" in response.text:
                self._defaults = {}
                return await self._post(client, request)
            if "max_tokens" in request and "max_completion_tokens" in response.text:
                request = request.copy()
                request["max_completion_tokens"] = request.pop("max_tokens")
                return await self._post(client, request)
        text = _reply_in(response)
        return self._explain(response) if text is None else Answer(text)

    def _explain(self, response: httpx.Response) -> Answer:
        """Decide whether an error concerns this question, will pass, or stops the run."""
        status = response.status_code
        error = _error_in(response)
        shown = response.text.replace(self._key, "***") if self._key else response.text  # some quote the key
        fault = f"HTTP {status}: {shown!r:.200}"
        if status == 402 or "insufficient_quota" in (error.get("code"), error.get("type")):
            raise TandemError(f"The judge's account has no credit ({fault}). Add some, and run the same command again.")
        is_flagged = isinstance(error.get("metadata"), dict) and {"reasons", "flagged_input"} & set(error["metadata"])
        if (status in REFUSALS and not is_flagged) or response.is_redirect:
            raise InputError(f"The judge refuses the request ({fault}). Check its {REFUSALS.get(status, 'base_url')}.")
        if response.is_client_error and status not in PASSING_FAULTS:
            return Answer(fault=fault)
        # Gemini names the pause in the body, as "40s".
        asked = [response.headers.get("Retry-After", ""), *re.findall(r'"retryDelay":\s*"(.*?)s"', response.text)]
        seconds = max((float(text) for text in asked if re.fullmatch(r"\d{1,6}(\.\d+)?", text)), default=0.0)
        if time.monotonic() + seconds > max(self._not_before, time.monotonic()) + LONGEST_PAUSE:
            logger.warning(f"The judge asks for a pause of {seconds:.0f} seconds.")
        self._not_before = max(self._not_before, time.monotonic() + seconds)
        return Answer(fault=fault, is_outage=True)


def _reply_in(response: httpx.Response) -> str | None:
    """Return the assistant's text, which is empty if it was cut short, or None if this is no chat completion."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        choice = response.json()["choices"][0]
        if choice.get("finish_reason") in ("length", "content_filter"):
            return ""
        text = choice["message"].get("content") or ""
        if response.is_success and choice.get("finish_reason") != "error":
            return text if isinstance(text, str) else "".join(part["text"] for part in text if part["type"] == "text")
    return None


def _error_in(response: httpx.Response) -> dict[str, Any]:
    with suppress(ValueError, LookupError, TypeError):
        return dict(response.json()["error"])
    return {}


def _chat_url(base_url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        url = httpx.URL(base_url)
        if url.scheme in ("http", "https") and url.host:
            return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
    raise InputError("`base_url` must be a URL such as 'http://localhost:8000/v1'")


def _read_key(variable: str | None, url: httpx.URL) -> str:
    """Read the key that the user has named. OpenAI's is the default only for the servers that it is meant for."""
    trusted = [httpx.URL(one) for one in (OPENAI_URL, os.environ.get("OPENAI_BASE_URL", ""))]
    if not variable and all((one.scheme, one.netloc) != (url.scheme, url.netloc) for one in trusted):
        return ""
    key = os.environ.get(variable or "OPENAI_API_KEY", "").strip()
    if variable and not key:  # the name is not shown, because it may be the key itself
        raise InputError("`api_key_env` names an environment variable that is not set. Put the key in that variable")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the key in {variable or 'OPENAI_API_KEY'} has characters that no key has. Set it again")
    return key
