"""Calls a reward function, sync or async. The trainer's process and the workers both use this."""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tandem.rewards.outcome import MetricLog, Outcome, RewardFailure
from tandem.system.event_loop import EventLoopThread

LOGGERS = ("log_metric", "log_extra")

Pending = Outcome | Callable[[], Any]  # an outcome, or an async function that gives it


@dataclass(frozen=True)
class RewardCall:
    """One call of a reward function, as data that a worker can receive."""

    keywords: dict[str, Any]
    count: int = 1  # of the completions, and so of the scores that it must return
    seed: int = 0
    loggers: tuple[str, ...] = ()  # those that the function takes


def call_function(function: Callable[..., Any], call: RewardCall) -> Pending:
    """Call the function and check its result. An async function is left for `AsyncCalls.finish`."""
    outcome = Outcome()
    loggers = {"log_metric": MetricLog(outcome), "log_extra": outcome.log_extra}
    with _recording_errors(outcome):
        result = function(**call.keywords, **{name: loggers[name] for name in call.loggers})
        if inspect.isawaitable(result):
            return partial(_await_result, result, outcome, call.count)
        outcome.accept(result, call.count)
    return outcome


class AsyncCalls:
    """Runs async rewards on one event loop, which starts when the first is called.

    The loop has its own thread, because a notebook already runs one on the main thread. It lasts from batch to batch,
    because clients bind to the first loop that they run on.
    """

    def __init__(self) -> None:
        self._loop: EventLoopThread | None = None
        self.shared_loop: EventLoopThread | None = None  # to use instead, as tools and rewards may share a client

    def finish(self, pending: list[Pending]) -> list[Outcome]:
        """The outcome of each call. The async ones run concurrently."""
        running = [one if isinstance(one, Outcome) else self._started().submit(one()) for one in pending]
        return [one if isinstance(one, Outcome) else one.result() for one in running]

    def close(self) -> None:
        """Stop the loop."""
        if self._loop:
            self._loop.close()
            self._loop = None

    def _started(self) -> EventLoopThread:
        if self.shared_loop:
            return self.shared_loop
        self._loop = self._loop or EventLoopThread("tandem-reward")
        return self._loop


async def _await_result(result: Awaitable[Any], outcome: Outcome, count: int) -> Outcome:
    with _recording_errors(outcome):
        outcome.accept(await result, count)
    return outcome


@contextmanager
def _recording_errors(outcome: Outcome) -> Iterator[None]:
    caller = os.getpid()
    try:
        yield
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if os.getpid() != caller and isinstance(error, SystemExit):
            os._exit(error.code if isinstance(error.code, int) else error.code is not None)
        outcome.failure = RewardFailure.of(error)
    if os.getpid() != caller:  # the function forked, and its copy must not go on as a second caller
        os._exit(outcome.failure is not None)
