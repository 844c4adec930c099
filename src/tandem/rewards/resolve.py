"""Turns a reward from the config or from Python into its runner, and reports the mistakes in it."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tandem.rewards
from tandem.config.adapters import adapter_folder
from tandem.config.locations import check_model
from tandem.config.rewards import RewardConfig
from tandem.errors import InputError, did_you_mean
from tandem.rewards.batch import SUPPLIED
from tandem.rewards.judge_runner import JudgeRunner
from tandem.rewards.model import RewardModel
from tandem.rewards.runners import BuiltinRunner, InProcess, InWorkers, Runner

BUILTINS: dict[str, Callable[..., Any]] = {name: getattr(tandem.rewards, name) for name in tandem.rewards.__all__}


@dataclass
class Reward:
    """A reward passed from Python. A callable runs in this process."""

    function: Any  # a callable, sync or async, a sequence-classification module, or the name of either
    weight: float = 1.0
    name: str | None = None
    tokenizer: Any = None  # a module's; unset: loaded from where the module came from
    sources: Sequence[str] | None = None  # the names of the sources whose rows it scores; unset: all


def resolve(reward: RewardConfig | Reward, key: str, template_args: dict[str, Any]) -> tuple[str, Runner]:
    """The reward's default name and its runner. `key` is its place in the config, for messages."""
    if isinstance(reward, Reward):
        return _from_python(reward, key, template_args)
    if reward.model is not None:
        if reward.args:
            raise InputError(f"{key}.args: a reward model takes no arguments. Remove them.")
        _check_reward_model(f"{key}.model", reward.model, reward.revision)
        return Path(reward.model).name, RewardModel(f"{key}.model", reward.model, None, template_args, reward.revision)
    target = reward.function or ""
    if target in BUILTINS:
        function = BUILTINS[target]
        if "timeout" in reward.args:
            raise InputError(f"{key}.args.timeout: set the deadline in {key}.timeout.")
        deadline = {"timeout": reward.timeout} if "timeout" in _options(function) else {}
        return target, _builtin(function, reward.args | deadline, key)
    return target.rpartition(":")[2], _in_workers(target, reward, key)


def as_config(name: str) -> RewardConfig:
    """What a name means when Python passes it."""
    is_builtin = name in BUILTINS and not Path(name, "config.json").is_file()  # a reward model may be called judge
    return RewardConfig(function=name) if is_builtin or ":" in name else RewardConfig(model=name)


def _from_python(reward: Reward, key: str, template_args: dict[str, Any]) -> tuple[str, Runner]:
    function = reward.function
    if isinstance(function, str) and as_config(function).function:
        return resolve(as_config(function), key, template_args)
    if isinstance(function, str):
        _check_reward_model(key, function)
        return Path(function).name, RewardModel(key, function, reward.tokenizer, template_args)
    if "torch" in sys.modules and isinstance(function, sys.modules["torch"].nn.Module):
        source = getattr(getattr(function, "config", None), "name_or_path", "")
        return Path(source).name or type(function).__name__, RewardModel(key, function, reward.tokenizer, template_args)
    if not callable(function):
        raise InputError(f"{key}: {function!r:.60} is not a function. Pass a callable or a reward model.")
    inner, args = (function.func, function.keywords) if isinstance(function, partial) else (function, {})
    name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    return name, _builtin(inner, args, key) if inner in BUILTINS.values() else InProcess(function)


def _check_reward_model(key: str, name: str, revision: str = "main") -> None:
    check_model(key, name, revision)
    if adapter_folder(name, revision):
        raise InputError(f"{key}: {name} is an adapter. Merge it into its base model, and name the result.")


def _options(builtin: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(builtin).parameters
    return {name: parameter.default for name, parameter in parameters.items() if parameter.kind.name == "KEYWORD_ONLY"}


def _builtin(function: Callable[..., Any], args: dict[str, Any], key: str) -> Runner:
    options = _options(function)
    _check_args(args, list(options), function.__name__, key)
    for option, value in (options | args).items():
        if value is inspect.Parameter.empty:
            raise InputError(f"{key}.args: {function.__name__} needs `{option}`. Add args = {{ {option} = ... }}.")
    bound = partial(function, **options | args)
    try:
        bound([])  # an empty batch checks the options and nothing else
    except InputError as error:
        raise InputError(f"{key}.args: {error}.") from None
    return JudgeRunner(bound, key) if function is tandem.rewards.judge else BuiltinRunner(bound)


def _in_workers(target: str, reward: RewardConfig, key: str) -> Runner:
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise InputError(
            f"{key}.function: {target!r} is not a built-in reward.{did_you_mean(target, BUILTINS)} "
            f"Name one of {', '.join(BUILTINS)}, or your own as 'file.py:name' or 'package.module:name'."
        )
    if supplied := [arg for arg in reward.args if arg in SUPPLIED]:
        raise InputError(f"{key}.args.{supplied[0]}: the trainer passes this keyword itself. Remove it.")
    try:
        runner = InWorkers(target, reward.args, reward.timeout)
    except InputError as error:
        raise InputError(f"{key}.function: {error}") from None
    try:
        if not runner.signature.takes_any:
            _check_args(reward.args, [one for one in runner.signature.names if one not in SUPPLIED], name, key)
    except InputError:
        runner.close()
        raise
    return runner


def _check_args(args: dict[str, Any], known: list[str], function: str, key: str) -> None:
    for arg in args:
        if arg not in known:
            hint = did_you_mean(arg, known) or f" It takes {', '.join(known) or 'none'}."
            raise InputError(f"{key}.args.{arg}: {function} has no such option.{hint}")
