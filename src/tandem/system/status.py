"""Lets any part of Tandem say what it is doing, such as compiling or generating, for a display to show."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Activity:
    """Something that is under way."""

    text: str
    started: float
    tokens: int = 0

    @property
    def seconds(self) -> float:
        """How long it has taken so far."""
        return time.monotonic() - self.started

    def __str__(self) -> str:
        return f"{self.text} at {self.tokens / max(self.seconds, 1e-9):,.0f} tokens/s" if self.tokens else self.text


activities: list[Activity] = []  # of all threads, the oldest first
listeners: list[Callable[[Activity], None]] = []  # each is called when an activity begins


@contextmanager
def doing(text: str) -> Iterator[None]:
    """Say that this is happening for the length of the block. It may decorate a function too."""
    activity = Activity(text, time.monotonic())
    activities.append(activity)
    try:
        for listener in tuple(listeners):
            listener(activity)
        yield
    finally:
        activities.remove(activity)


def count_tokens(text: str, tokens: int) -> None:
    """Add to the tokens of the activity with this text, if it is under way."""
    for activity in tuple(activities):
        if activity.text == text:
            activity.tokens += tokens


def describe() -> str:
    """All that is under way, such as "evaluating, generating at 310 tokens/s"."""
    return ", ".join(map(str, tuple(activities)))
