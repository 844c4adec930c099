"""What decides the result of a run, so that a change to it can be named before the run goes on."""

import functools
import inspect
import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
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
from tandem.rewards.llm_judge import CONNECTION_OPTIONS
from tandem.rewards.resolve import BUILTINS, as_config
from tandem.rewards.scorer import Reward
from tandem.run.checksums import checksums
from tandem.run.code_digests import command_files, file_digests, file_of, object_digests, source_of
from tandem.run.inputs import Inputs
from tandem.system.digest import digest
from tandem.system.redaction import redact

# These change speed, memory or what is recorded. At most they change rounding, as another parallel layout does.
INCIDENTAL = (
    "run.dir", "run.threads", "run.checkpoint_every", "run.keep_checkpoints", "run.report_to", "run.save_rollouts",
    "trainer", "generator", "cluster", "slurm", "rollout.max_concurrent_episodes", "rollout.tool_timeout",
    "rollout.mcp_env", "eval.keep_best",
)  # fmt: skip
# These are incidental too, unless the learning rate follows the evaluations.
EVALUATION = ("eval", "run.eval_every", "data.eval_split")
# These count by their digests and not by their paths, so that a project may move.
BY_CONTENT = (
    "data.train", "data.eval", "data.train_revision", "data.eval_revision", "data.chat_template", "rewards",
    "rollout.agent", "rollout.tools", "rollout.environment",
)  # fmt: skip
MIX = "the mix"
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
MODEL_TEXTS = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja",
)  # fmt: skip
PROCESSOR_TEXTS = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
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
        if config.optimizer.follows_evaluations and inputs.eval_rows:
            digests["data.eval"] = digest(_data_digests(inputs.eval_rows).values())
        if template := read_chat_template(config.data):
            digests["data.chat_template"] = digest([template])
        digests |= _agent_digests(inputs)
        if config.algorithm.has_custom_loss:  # by its file's contents, like a reward
            digests |= _reward_digests("algorithm.loss", RewardConfig(function=config.algorithm.loss))
        if ":" in config.algorithm.advantage:
            digests |= _reward_digests("algorithm.advantage", RewardConfig(function=config.algorithm.advantage))
        digests |= model_digests(config.model)
        if inputs.has_images:
            digests["the image processor"] = digest(_processor_parts(inputs))
        if config.teacher_model and (teacher := model_digests(config.teacher_model)):
            digests["teacher.name"] = digest(teacher.values())
        if adapters := getattr(inputs.supplied.model, "active_peft_config", None):
            digests["lora.peft_config"] = digest(getattr(adapters, name, None) for name in ADAPTER_SETTINGS)
        for index, reward in enumerate(rewards):
            digests |= _reward_digests(f"rewards.{index}", reward, inputs.scorer.import_path)
        return cls(config, digests)

    def changes_from(self, earlier: "Identity") -> dict[str, str]:
        """Describe each key that differs. A value that is still `auto` matches what it came to."""
        old = earlier._settings()
        new = self._settings()
        changes = {
            key: f"{_shown(key, old.get(key))} is now {_shown(key, new.get(key))}"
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
        for index, reward in enumerate(self.config.rewards):
            if key == f"rewards.{index}":
                return f"its code, weight or args have changed ({reward.function or reward.model})"
        if key.endswith("(from Python)"):
            return "its code, weight or args have changed"
        if key == f"data.train ({MIX})":
            return "the sources' names, order or weights have changed"
        if key == "model files":
            return f"the config, tokenizer or chat template in {self.config.model.name} has changed"
        source = {"model.name": self.config.model.name, "data.train": self.config.data.train}.get(key)
        return f"its contents have changed{f' ({redact(key, source)})' if source else ''}"

    def _settings(self) -> dict[str, Any]:
        """The config's values that decide the result, by dotted key, less those that a digest stands for."""
        config = self.config
        skipped = (
            *INCIDENTAL,
            *BY_CONTENT,
            *self.digests,
            *(() if config.optimizer.follows_evaluations else EVALUATION),
        )
        values = {
            f"{section}.{key}": value
            for section, keys in config.model_dump().items()
            if section not in skipped
            for key, value in (keys or {}).items()
            if f"{section}.{key}" not in skipped
        }
        for index, reward in enumerate(config.rewards):
            own = reward.model_dump(include={"revision", "on_timeout"}, exclude_defaults=True)
            values |= {f"rewards.{index}.{key}": value for key, value in own.items()}
        engine = {"engine": config.generator.engine, "max_context_tokens": config.generator.max_context_tokens}
        return values | {f"generator.{key}": value for key, value in engine.items()}


def _data_digests(mix: Mix) -> dict[str, str]:
    """One for a single source without a name. Otherwise one for each source, and one for how they are mixed."""
    if not mix.parts[0].name:
        return {"data.train": digest(_row_parts(mix.parts[0]))}
    digests = {f"data.train ({MIX})": digest([part.name, part.weight] for part in mix.parts)}
    for part in mix.parts:
        prompt = [part.settings.prompt_column, part.settings.prompt_template]
        digests[f"data.train ({part.name})"] = digest(chain([prompt], _row_parts(part)))
    return digests


def _row_parts(part: Any) -> Iterable[Any]:
    """Yield a source's rows. Those that are made as training goes count by their code, and by what that reads."""
    if not (live := part.live):
        return chain(part.rows.blocks(), part.rows.image_digests)
    return chain([live.length if live.has_epochs else None, object_digests("data", live.code)], live.stored_rows)


def model_digests(model: ModelConfig) -> dict[str, str]:
    """The digests of a model's folder, and of those that an adapter builds on. A model on the hub has none."""
    if not Path(model.name).is_dir():
        return {}
    models = lineage(model)
    folders = [Path(one.name) for one in models if Path(one.name).is_dir()]
    weights: list[Any] = list(map(_weight_checksums, folders))
    weights += [one.name for one in models if Path(one.name) not in folders]
    for settings in map(adapter_settings, filter(None, (adapter_folder(one.name, one.revision) for one in models))):
        weights.append([settings.get(name) for name in ADAPTER_SETTINGS if name != "target_modules"])
    texts = (folder / name for folder in folders for name in MODEL_TEXTS)
    return {"model.name": digest(weights), "model files": digest(path.read_bytes() for path in texts if path.is_file())}


def _processor_parts(inputs: Inputs) -> list[Any]:
    """List the settings of a script's own processor, or else the files of the model's."""
    if given := inputs.supplied.processor:
        return [type(given.image_processor).__name__, given.image_processor.to_json_string()]
    models = lineage(inputs.config.model) if Path(inputs.config.model.name).is_dir() else []
    files = (Path(model.name, name) for model in models for name in PROCESSOR_TEXTS)
    return [file.read_bytes() for file in files if file.is_file()]


def _shown(key: str, value: Any) -> str:
    return "unset" if value is None else json.dumps(redact(key, value), default=str)


def _weight_checksums(folder: Path) -> dict[str, int]:
    return checksums(folder, [path.name for pattern in WEIGHT_FILES for path in folder.glob(pattern)])


def _agent_digests(inputs: Inputs) -> dict[str, str]:
    """Digest the agent, the tools and the environment. What the config names counts by its whole file."""
    code = inputs.agent_code
    environments = code.environment.values() if isinstance(code.environment, Mapping) else [code.environment]
    kinds = {"rollout.agent": [code.agent], "rollout.tools": code.tools, "rollout.environment": environments}
    digests: dict[str, str] = {}
    for key, given in kinds.items():
        if not (values := tuple(value for value in given if value is not None)):
            continue
        if inputs.supplied.agent_code:
            digests |= object_digests(key, values)
            continue
        parts: list[Any] = []
        hashed: list[Path] = []
        for value in values:
            if isinstance(value, str):  # the command of an MCP server, whose files may move
                parts.append([Path(word).name for word in shlex.split(value)])
            else:
                module = inspect.getmodule(value)
                is_builtin = not module or module.__name__.startswith("tandem.")  # it goes by its name
                file = None if is_builtin else file_of(getattr(module, "__file__", None) or "")
                parts += [getattr(value, "__qualname__", None), module and file and inspect.getsource(module)]
                hashed += filter(None, [file])
        named = getattr(inputs.config.rollout, key.removeprefix("rollout."))
        files = [
            file
            for target in (named if isinstance(named, list) else [named])
            for file in (command_files(target) if target in values else [file_of(target.rpartition(":")[0])])
        ]
        digests |= {key: digest(parts)} | file_digests(key, filter(None, files), but=hashed)
    return digests


def _reward_digests(key: str, reward: RewardConfig | Reward, import_path: Sequence[str] = ()) -> dict[str, str]:
    """Digest a reward's weight, sources and arguments, and its code or model. A built-in one goes by its name."""
    head: list[Any] = [reward.weight, *([] if reward.sources is None else [sorted(reward.sources)])]
    if isinstance(reward, Reward) and reward.on_timeout != "worst":  # that of a config is a setting
        head.append(reward.on_timeout)
    named = reward if isinstance(reward, RewardConfig) else _as_named(reward.function)
    if named is None:
        return object_digests(key, (digest(head), reward.function))
    if named.model is not None and Path(named.model).is_dir():
        return {f"{key} (the model)": digest([*head, _weight_checksums(Path(named.model))])}
    if named.model is not None:
        return {key: digest([*head, named.model])}
    place, _, name = str(named.function).rpartition(":")
    incidental = (*CONNECTION_OPTIONS, "timeout") if named.function == "judge" else ()
    call = [name, sorted(item for item in named.args.items() if item[0] not in incidental)]
    files = [file] if (file := file_of(place)) else []
    is_python_object = isinstance(reward, Reward) and not isinstance(reward.function, str)
    own = {f"{key} (from Python)" if is_python_object else key: digest([*head, call, *map(source_of, files)])}
    return own | file_digests(key, files, but=files, import_path=import_path)


def _as_named(function: Any) -> RewardConfig | None:
    """How a config would name a reward that Python passed, if it is a name or a built-in function."""
    if isinstance(function, str):
        return as_config(function)
    inner, args = (function.func, function.keywords) if isinstance(function, functools.partial) else (function, {})
    return next((RewardConfig(function=name, args=args) for name, each in BUILTINS.items() if each is inner), None)
