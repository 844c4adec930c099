"""What decides the result of a run, so that a change to it can be named before the run goes on."""

import functools
import importlib.util
import inspect
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from tandem.config.adapters import adapter_folder, adapter_settings, lineage
from tandem.config.model import ModelConfig
from tandem.config.rewards import RewardConfig
from tandem.config.schema import Config
from tandem.data import Mix
from tandem.data.chat_file import read_chat_template
from tandem.rewards.llm_judge import CONNECTION_OPTIONS, judge
from tandem.rewards.resolve import BUILTINS, as_config
from tandem.rewards.scorer import Reward
from tandem.run.inputs import Inputs
from tandem.system.digest import digest

# These change speed, memory or what is recorded. At most they change rounding, as another parallel layout does.
INCIDENTAL = (
    "run.dir", "run.threads", "run.checkpoint_every", "run.keep_checkpoints", "run.eval_every", "run.report_to",
    "run.save_rollouts", "data.eval", "data.eval_split", "eval", "trainer", "generator", "cluster", "slurm",
    "rollout.max_concurrent_episodes", "rollout.tool_timeout",
)  # fmt: skip
# These count by their digests and not by their paths, so that a project may move.
BY_CONTENT = (
    "data.train",
    "data.chat_template",
    "rewards",
    "rollout.agent",
    "rollout.tools",
    "rollout.environment",
)
MIX = "data.train (the mix)"
WEIGHTS_SAMPLE_BYTES = 2**20
MODEL_TEXTS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
ADAPTER_SETTINGS = ("r", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "init_lora_weights", "target_modules")


@dataclass(frozen=True)
class Identity:
    """A run's config, with digests of the data, the model and the rewards that it names."""

    config: Config
    digests: dict[str, str]  # by the key that names the thing

    @classmethod
    def of(cls, inputs: Inputs) -> "Identity":
        """Compute the identity of a run with these inputs."""
        config = inputs.config
        rewards: Sequence[RewardConfig | Reward] = inputs.supplied.rewards or config.rewards
        digests = {} if inputs.train_rows is None else _data_digests(inputs.train_rows)
        if template := read_chat_template(config.data):
            digests["data.chat_template"] = digest([template])
        digests |= _agent_digests(inputs)
        if config.algorithm.has_custom_loss:  # by its file's contents, like a reward
            digests["algorithm.loss"] = digest(_reward_parts(RewardConfig(function=config.algorithm.loss)))
        digests |= model_digests(config.model)
        if adapters := getattr(inputs.supplied.model, "active_peft_config", None):
            digests["lora.peft_config"] = digest(getattr(adapters, name, None) for name in ADAPTER_SETTINGS)
        for index, reward in enumerate(rewards):
            digests[f"rewards.{index}"] = digest(_reward_parts(reward))
        return cls(config, digests)

    def changes_from(self, earlier: "Identity") -> dict[str, str]:
        """Describe each key that differs. A value that is still `auto` matches what it came to."""
        old = earlier._settings()
        new = self._settings()
        changes = {
            key: f"{_shown(old.get(key))} is now {_shown(new.get(key))}"
            for key in {**old, **new}
            if old.get(key) != new.get(key) and not (key.startswith("model.") and new.get(key) == "auto")
        }
        for key in {**earlier.digests, **self.digests}:
            before = earlier.digests.get(key)
            now = self.digests.get(key)
            if before != now:
                changes.setdefault(key, "is new" if before is None else "is gone" if now is None else self._change(key))
        return changes

    def _change(self, key: str) -> str:
        """Say what it means that this key's digest has changed."""
        if key.startswith("rewards."):
            index = int(key.removeprefix("rewards."))
            named = f" ({self.config.rewards[index].function})" if index < len(self.config.rewards) else ""
            return f"its code, weight or args have changed{named}"
        if key == MIX:
            return "the sources' names, order or weights have changed"
        if key == "model files":
            return f"the config, tokenizer or chat template in {self.config.model.name} has changed"
        source = {"model.name": self.config.model.name, "data.train": self.config.data.train}.get(key)
        return f"its contents have changed{f' ({source})' if source else ''}"

    def _settings(self) -> dict[str, Any]:
        """The config's values that decide the result, by dotted key, less those that a digest stands for."""
        skipped = (*INCIDENTAL, *BY_CONTENT, *self.digests)
        values = {
            f"{section}.{key}": value
            for section, keys in self.config.model_dump().items()
            if section not in skipped
            for key, value in (keys or {}).items()
            if f"{section}.{key}" not in skipped
        }
        if self.config.data.overlong == "drop":  # then it decides which prompts there are
            values["generator.max_context_tokens"] = self.config.generator.max_context_tokens
        return values | {"generator.engine": self.config.generator.engine}


def _data_digests(mix: Mix) -> dict[str, str]:
    """One for a single source without a name. Otherwise one for each source, and one for how they are mixed."""
    if not mix.parts[0].name:
        return {"data.train": digest(mix.parts[0].rows.blocks())}
    digests = {MIX: digest([part.name, part.weight] for part in mix.parts)}
    for part in mix.parts:
        prompt = [part.settings.prompt_column, part.settings.prompt_template]
        digests[f"data.train ({part.name})"] = digest(chain([prompt], part.rows.blocks()))
    return digests


def model_digests(model: ModelConfig) -> dict[str, str]:
    """The digests of a model's folder, and of those that an adapter builds on. A model on the hub has none."""
    if not Path(model.name).is_dir():
        return {}
    models = lineage(model)
    folders = [Path(one.name) for one in models if Path(one.name).is_dir()]
    weights: list[Any] = [part for folder in folders for part in _model_parts(folder)]
    weights += [[one.name, one.revision] for one in models if Path(one.name) not in folders]
    for settings in map(adapter_settings, filter(None, (adapter_folder(one.name, one.revision) for one in models))):
        weights.append([settings.get(name) for name in ADAPTER_SETTINGS if name != "target_modules"])
    texts = (folder / name for folder in folders for name in MODEL_TEXTS)
    return {"model.name": digest(weights), "model files": digest(path.read_bytes() for path in texts if path.is_file())}


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, default=str)


def _model_parts(folder: Path) -> Iterator[bytes]:
    """Yield the end of each weight file, which stands for it because reading a large model twice would take minutes."""
    patterns = ("*.safetensors", "pytorch_model*.bin", *["adapter_model.bin"] * bool(adapter_folder(str(folder))))
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - WEIGHTS_SAMPLE_BYTES))
            yield file.read()


def _agent_digests(inputs: Inputs) -> dict[str, str]:
    """Code that the config names counts by its whole file, and code from Python by its own source."""
    code = inputs.agent_code
    environments = code.environment.values() if isinstance(code.environment, Mapping) else [code.environment]
    kinds = {"rollout.agent": [code.agent], "rollout.tools": code.tools, "rollout.environment": environments}

    def parts(value: Any) -> Iterator[Any]:
        if isinstance(value, str):  # the command of an MCP server, whose files may move
            yield [Path(word).name for word in shlex.split(value)]
            return
        yield getattr(value, "__qualname__", None)
        module = None if inputs.supplied.agent_code else inspect.getmodule(value)
        if inspect.isclass(value) or module:
            with suppress(OSError, TypeError):  # typed at a prompt
                yield inspect.getsource(module or value)
        else:
            yield from _callable_parts(value)

    found = {key: [value for value in values if value is not None] for key, values in kinds.items()}
    return {key: digest(part for value in values for part in parts(value)) for key, values in found.items() if values}


def _reward_parts(reward: RewardConfig | Reward) -> Iterator[Any]:
    """Yield what a reward's digest is made of: its weight, its arguments, and its code or model."""
    yield reward.weight
    if reward.sources is not None:
        yield sorted(reward.sources)
    if isinstance(reward, Reward) and isinstance(reward.function, str):
        reward = as_config(reward.function)
    if isinstance(reward, Reward):
        yield from _callable_parts(reward.function)
    elif reward.model is not None:
        yield from _model_parts(Path(reward.model)) if Path(reward.model).is_dir() else [reward.model]
    else:
        place, _, name = str(reward.function).rpartition(":")
        incidental = CONNECTION_OPTIONS if reward.function == "judge" else ()
        yield [name, sorted(item for item in reward.args.items() if item[0] not in incidental)]
        if place and not place.endswith(".py"):
            try:
                place = getattr(importlib.util.find_spec(place), "origin", None) or ""
            except (ImportError, ValueError):
                yield place
        if place.endswith(".py") and Path(place).is_file():
            yield Path(place).read_bytes().replace(b"\r\n", b"\n")


def _callable_parts(function: Any) -> Iterator[Any]:
    """Yield a callable's source, and the numbers and texts that it closes over. What it calls is not followed."""
    values: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        values |= {**dict(zip(map(str, range(len(function.args))), function.args, strict=True)), **function.keywords}
        function = function.func
    if function is judge:
        values = {name: value for name, value in values.items() if name not in (*CONNECTION_OPTIONS, "timeout")}
    source = _recorded_source(function)
    if source:
        code = next(filter(inspect.iscode, compile(source, "<built-in reward>", "exec").co_consts))
        values |= {str(index - 100): value for index, value in enumerate(code.co_consts)}
    elif inspect.isfunction(function):
        with suppress(ValueError):  # a variable that is not assigned yet
            closure = inspect.getclosurevars(function)
            values |= {**closure.globals, **closure.nonlocals}
        values |= {str(index - 100): value for index, value in enumerate(function.__code__.co_consts)}
    else:
        values |= getattr(getattr(function, "__self__", function), "__dict__", {"": function})
    yield sorted((name, value) for name, value in values.items() if isinstance(value, int | float | str))
    try:
        yield source or inspect.getsource(function if inspect.isroutine(function) else type(function))
    except (OSError, TypeError):  # typed at a prompt
        yield getattr(getattr(function, "__code__", None), "co_code", type(function).__name__)


def _recorded_source(function: Any) -> str | None:
    """The text that stands for a built-in reward. It is fixed, so that a run can resume under a newer Tandem."""
    if not inspect.isfunction(function) or function not in BUILTINS.values():
        return None
    sources = json.loads(Path(__file__).with_name("builtin_rewards.json").read_text())
    return sources.get(function.__name__, f"def {function.__name__}(): ...")
