"""Gives a reward function the whole `transformers.TrainerState`, as TRL does."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tandem.rewards.resolve import BUILTINS, Reward
from tandem.rewards.signature import Signature
from tandem.types import TrainerState


def in_trl_convention(reward: Reward, current_state: Callable[[], Any]) -> Reward:
    """Wrap a user's function. `current_state` returns the trainer's `transformers.TrainerState`."""
    function = reward.function
    inner = function.func if isinstance(function, partial) else function
    if isinstance(function, str | torch.nn.Module) or inner in BUILTINS.values():
        return reward
    return replace(reward, function=_Function(function, current_state))


def reward_name(function: Any) -> str:
    """The name under which a reward is logged."""
    if isinstance(function, torch.nn.Module):
        function = getattr(getattr(function, "config", None), "name_or_path", "") or type(function).__name__
    if isinstance(function, str):
        return function.rpartition("/")[2]
    inner = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__))


class _Function:
    """A reward function that sees the whole `TrainerState`."""

    def __init__(self, function: Callable[..., Any], current_state: Callable[[], Any]) -> None:
        self._function = function
        self._current_state = current_state
        self._takes = takes = Signature.of(function)
        kind = inspect.Parameter
        parameters = [
            kind(name, kind.KEYWORD_ONLY, default=kind.empty if name in takes.required else None)
            for name in takes.names
        ]
        self.__signature__ = inspect.Signature(parameters + [kind("_others", kind.VAR_KEYWORD)] * takes.takes_any)
        self.__name__ = reward_name(function)

    def __call__(self, /, **keywords: Any) -> Any:
        if "trainer_state" in keywords:
            keywords["trainer_state"] = self._whole_state(keywords["trainer_state"])
        return self._function(**{name: value for name, value in keywords.items() if self._takes.takes(name)})

    def _whole_state(self, native: TrainerState) -> Any:
        state = copy.copy(self._current_state())
        for name in ("step", "total_steps", "max_steps", "should_stop", "finished"):
            setattr(state, name, getattr(native, name))
        return state
