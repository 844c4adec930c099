"""Loads a reward from the config or from Python, and reports the mistakes in it."""

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import tandem.rewards
from tandem.config.adapters import adapter_folder
from tandem.config.locations import check_model
from tandem.config.rewards import Fallback, RewardConfig
from tandem.errors import InputError, did_you_mean
from tandem.rewards.batch import SUPPLIED
from tandem.rewards.builtin import close_workers
from tandem.rewards.llm_judge import judge, parse_template
from tandem.rewards.model import RewardModel
from tandem.rewards.runners import InProcess, InWorkers, Runner
from tandem.rewards.workers.pool import RewardPool

BUILTINS: dict[str, Callable[..., Any]] = {name: getattr(tandem.rewards, name) for name in tandem.rewards.__all__}


@dataclass
class Reward:
    """A reward passed from Python. A callable runs in this process."""

    function: Any  # a callable, sync or async, a sequence-classification module, or the name of either
    weight: float = 1.0
    name: str | None = None
    tokenizer: Any = None  # a module's; unset: loaded from where the module came from
    sources: Sequence[str] | None = None  # the names of the sources whose rows it scores; unset: all
    on_timeout: Fallback = "worst"  # for a built-in, or a function that is given by name


@dataclass(frozen=True)
class LoadedReward:
    """A reward that is ready to score."""

    name: str
    runner: Runner
    builtin: partial[Any] | None = None  # with all its options
    weight: float = 1.0
    sources: Sequence[str] | None = None
    on_timeout: Fallback = "worst"

    def scores(self, source: str) -> bool:
        """Whether it scores the rows of this source."""
        return self.sources is None or source in self.sources


def load_reward(
    reward: RewardConfig | Reward, key: str, template_args: dict[str, Any], cleanup: ExitStack
) -> LoadedReward:
    """Load a function, but no model yet. `key` is its place in the config, and `cleanup` gets to end its workers."""
    if not math.isfinite(reward.weight):
        raise InputError(f"{key}.weight: must be a finite number, not {reward.weight}.")
    on_timeout = reward.on_timeout
    if on_timeout not in ("worst", "skip") and not (isinstance(on_timeout, int | float) and math.isfinite(on_timeout)):
        raise InputError(f'{key}.on_timeout: must be "worst", "skip" or a number, not {on_timeout!r}.')
    tokenizer = getattr(reward, "tokenizer", None)
    named = as_config(reward.function) if isinstance(reward, Reward) and isinstance(reward.function, str) else reward
    if isinstance(named, Reward):
        loaded = _from_python(named, key, template_args)
    elif named.model is not None:
        loaded = _from_model_name(named, key, tokenizer, template_args)
    else:
        loaded = _from_function_name(named, key, cleanup)
    cleanup.callback(close_workers)  # any function may call a built-in
    sources = [reward.sources] if isinstance(reward.sources, str) else reward.sources
    name = reward.name or loaded.name
    return replace(loaded, name=name, weight=float(reward.weight), sources=sources, on_timeout=on_timeout)


def as_config(name: str) -> RewardConfig:
    """Turn a reward's name from Python into its config: a built-in, a function in a file, or else a reward model."""
    is_builtin = name in BUILTINS and not Path(name, "config.json").is_file()  # a reward model may be called judge
    return RewardConfig(function=name) if is_builtin or ":" in name else RewardConfig(model=name)


def _from_python(reward: Reward, key: str, template_args: dict[str, Any]) -> LoadedReward:
    function = reward.function
    if "torch" in sys.modules and isinstance(function, sys.modules["torch"].nn.Module):
        source = getattr(getattr(function, "config", None), "name_or_path", "")
        model = RewardModel(key, function, reward.tokenizer, template_args)
        return LoadedReward(Path(source).name or type(function).__name__, InProcess(model))
    if not callable(function):
        raise InputError(f"{key}: {function!r:.60} is not a function. Pass a callable or a reward model.")
    inner, args = (function.func, function.keywords) if isinstance(function, partial) else (function, {})
    if inner in BUILTINS.values():
        return _builtin(inner, args, key)
    name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    return LoadedReward(name, InProcess(function))


def _from_model_name(reward: RewardConfig, key: str, tokenizer: Any, template_args: dict[str, Any]) -> LoadedReward:
    name = str(reward.model)
    if reward.args:
        raise InputError(f"{key}.args: a reward model takes no arguments. Remove them.")
    check_model(f"{key}.model", name, reward.revision)
    if adapter_folder(name, reward.revision):
        raise InputError(f"{key}.model: {name} is an adapter. Merge it into its base model, and name the result.")
    model = RewardModel(f"{key}.model", name, tokenizer, template_args, reward.revision)
    return LoadedReward(Path(name).name, InProcess(model))


def _from_function_name(reward: RewardConfig, key: str, cleanup: ExitStack) -> LoadedReward:
    target = str(reward.function)
    if target in BUILTINS:
        if "timeout" in reward.args:
            raise InputError(f"{key}.args.timeout: set the deadline in {key}.timeout.")
        deadline = {"timeout": reward.timeout} if "timeout" in _options(BUILTINS[target]) else {}
        return _builtin(BUILTINS[target], reward.args | deadline, key)
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise InputError(
            f"{key}.function: {target!r} is not a built-in reward.{did_you_mean(target, BUILTINS)} "
            f"Name one of {', '.join(BUILTINS)}, or your own as 'file.py:name' or 'package.module:name'."
        )
    if supplied := [arg for arg in reward.args if arg in SUPPLIED]:
        raise InputError(f"{key}.args.{supplied[0]}: the trainer passes this keyword itself. Remove it.")
    pool = RewardPool(target)
    cleanup.callback(pool.close)
    try:
        runner = InWorkers(pool, reward.args, reward.timeout)
    except InputError as error:
        raise InputError(f"{key}.function: {error}") from None
    if not runner.signature.takes_any:
        _check_args(reward.args, [one for one in runner.signature.names if one not in SUPPLIED], name, key)
    return LoadedReward(name, runner)


def _builtin(function: Callable[..., Any], args: dict[str, Any], key: str) -> LoadedReward:
    options = _options(function)
    _check_args(args, list(options), function.__name__, key)
    for option, value in (options | args).items():
        if value is inspect.Parameter.empty:
            raise InputError(f"{key}.args: {function.__name__} needs `{option}`. Add args = {{ {option} = ... }}.")
    bound = partial(function, **options | args)
    try:
        bound([])  # an empty batch checks the options and nothing else
    except InputError as error:
        raise InputError(f"{key}.args: {str(error).rstrip('.')}.") from None
    if function is not judge:
        return LoadedReward(function.__name__, InProcess(bound), bound)
    runner = InProcess(lambda completions, **columns: bound(completions, columns))
    named = parse_template(bound.keywords["prompt_template"]).columns
    required = tuple(name.partition(".")[0] for name in named if name not in ("prompt", "completion"))
    runner.signature = replace(runner.signature, required=required)
    return LoadedReward(function.__name__, runner, bound)


def _options(builtin: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(builtin).parameters
    return {name: parameter.default for name, parameter in parameters.items() if parameter.kind.name == "KEYWORD_ONLY"}


def _check_args(args: dict[str, Any], known: list[str], function: str, key: str) -> None:
    for arg in args:
        if arg not in known:
            hint = did_you_mean(arg, known) or f" It takes {', '.join(known) or 'none'}."
            raise InputError(f"{key}.args.{arg}: {function} has no such option.{hint}")
