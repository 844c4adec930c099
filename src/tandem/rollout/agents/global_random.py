"""Gives each episode its own state of the global generators, for environments that seed them or draw from them."""

import asyncio
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from tandem.rollout.agents.calls import Call
from tandem.system.seeding import restore_states, save_states

LIBRARIES = ("random", "numpy")


def fingerprint() -> bytes:
    """Return bytes that change whenever the global generator of `random` or of NumPy is used."""
    return pickle.dumps(save_states(LIBRARIES))


def with_own_state(call: Call, seed: int, lock: asyncio.Lock) -> Call:
    """Make an episode's calls hold the lock, and go on from the state in which its last call left the generators."""
    own = {"random": random.Random(seed).getstate(), "numpy": np.random.RandomState(seed).get_state()}

    async def isolated(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal own
        async with lock:
            others = save_states(LIBRARIES)
            restore_states(own)
            try:
                return await call(function, *arguments, **keywords)
            finally:
                own = save_states(LIBRARIES)
                restore_states(others)

    return isolated
