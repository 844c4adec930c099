"""Gives each episode its own state of the global generators, for environments that seed them or draw from them."""

import asyncio
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from tandem.rollout.agents.calls import Call


def fingerprint() -> bytes:
    """Return bytes that change whenever the global generator of `random` or of NumPy is used."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def with_own_state(call: Call, seed: int, lock: asyncio.Lock) -> Call:
    """Make an episode's calls hold the lock, and go on from the state in which its last call left the generators."""
    own = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    async def isolated(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal own
        async with lock:
            others = _exchange(own)
            try:
                return await call(function, *arguments, **keywords)
            finally:
                own = _exchange(others)

    return isolated


def _exchange(state: tuple[Any, Any]) -> tuple[Any, Any]:
    before = random.getstate(), np.random.get_state()
    random.setstate(state[0])
    np.random.set_state(state[1])
    return before
