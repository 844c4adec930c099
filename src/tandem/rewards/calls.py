"""Calls a reward function, sync or async. The trainer's process and the workers both use this."""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from tandem.errors import Skip, TandemError
from tandem.rewards.outcome import TIMED_OUT, Missing, Outcome, RewardFailure, Score
from tandem.system.event_loop import shared_loop

LOGGERS = ("log_metric", "log_extra")
RUNNING: ContextVar[Outcome] = ContextVar("RUNNING")  # of the call that a run of Tandem is making

Pending = Outcome | Callable[[], Coroutine[Any, Any, Outcome]]  # an outcome, or an async function that gives it


@dataclass(frozen=True)
class RewardCall:
    """One call of a reward function, as data that a worker can receive."""

    keywords: dict[str, Any]
    count: int = 1  # of the completions, and so of the scores that it must return
    seed: int = 0
    loggers: tuple[str, ...] = ()  # those that the function takes


def call_function(function: Callable[..., Any], call: RewardCall) -> Pending:
    """Call the function and check its result. An async function is left for `finish`."""
    outcome = Outcome()
    with _recording(outcome):
        result = function(**call.keywords, **{name: getattr(outcome, name) for name in call.loggers})
        if inspect.isawaitable(result):
            return partial(_await_result, result, outcome, call.count)
        outcome.accept(result, call.count)
    return outcome


def finish(pending: Sequence[Pending]) -> list[Outcome]:
    """Return the outcome of each call. The async ones run concurrently."""
    running = [one if isinstance(one, Outcome) else shared_loop().submit(one()) for one in pending]
    try:
        return [one if isinstance(one, Outcome) else one.result() for one in running]
    finally:
        for one in running:
            if not isinstance(one, Outcome):
                one.cancel()


def report(name: str, scores: Sequence[Score], keywords: Mapping[str, Any], **counts: int) -> list[float | None]:
    """Return a built-in's scores in TRL's convention, and tell the run which are missing and what it has counted."""
    if outcome := RUNNING.get(None):
        outcome.reported += scores
        outcome.counts.update(counts)
    elif log_metric := keywords.get("log_metric"):  # in TRL's own trainer
        for key, number in (counts | {"timeouts": scores.count(TIMED_OUT)}).items():
            log_metric(f"rewards/{name}/{key}", number)
    return [None if isinstance(score, Missing) else score for score in scores]


async def _await_result(result: Awaitable[Any], outcome: Outcome, count: int) -> Outcome:
    with _recording(outcome):
        outcome.accept(await result, count)
    return outcome


@contextmanager
def _recording(outcome: Outcome) -> Iterator[None]:
    caller = os.getpid()
    token = RUNNING.set(outcome)
    try:
        yield
    except Skip as skip:
        outcome.missing = Missing(f"raised Skip: {skip}")
    except TandemError as error:
        outcome.error = error
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if os.getpid() != caller and isinstance(error, SystemExit):
            os._exit(error.code if isinstance(error.code, int) else error.code is not None)
        outcome.failure = RewardFailure.of(error)
    finally:
        RUNNING.reset(token)
    if os.getpid() != caller:  # the function forked, and its copy must not go on as a second caller
        os._exit(outcome.failure is not None)
