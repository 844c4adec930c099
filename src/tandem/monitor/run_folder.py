"""The run folder: the resolved config, metrics, rollouts and the final model."""

import itertools
import json
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tandem.config.files import dump_config, load_config
from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.monitor.callback import Callback
from tandem.rollout import Group, Metrics, Sample, TrainerState

# Anything else in the folder is the user's, and is never touched.
CONTENTS = ("config.toml", "metrics.jsonl", "rollouts", "model", "adapter")


class RunFolder(Callback):
    def __init__(self, config: Config, from_python: list[str]) -> None:
        """`from_python` names the inputs that the config does not describe."""
        assert config.run.dir is not None
        self.config, self.from_python = config, from_python
        self.path = Path(config.run.dir)
        self.model_dir = self.path / "model"

    def holds_this_run_finished(self) -> bool:
        if self.from_python or not self.model_dir.is_dir():
            return False
        try:
            saved = load_config(self.path / "config.toml")
        except InputError:
            return False
        for key in ("kernels", "dtype"):
            if getattr(self.config.model, key) == "auto":
                setattr(saved.model, key, "auto")
        return saved == self.config

    def check_available(self, restart: bool) -> None:
        if self._earlier_contents() and not restart:
            raise InputError(
                f"run.dir: {self.path} already has {self._earlier_contents()[0].name}, from a run that did not finish "
                "or had another config. Choose another run.dir, or pass --restart to move that run aside."
            )
        if any(Path(self.config.model.name).is_relative_to(path) for path in self._earlier_contents()):
            raise InputError(f"run.dir: the model to train is inside {self.path}, and would be moved. Choose another.")
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"run.dir: {nearest} is not a folder that can be written to. Choose another.")

    def begin(self, resolved: Config) -> None:
        """Move any earlier run to previous/N, and write the config."""
        text = dump_config(resolved)
        aside = next(path for n in itertools.count(1) if not (path := self.path / "previous" / str(n)).exists())
        for path in self._earlier_contents():
            aside.mkdir(parents=True, exist_ok=True)
            path.rename(aside / path.name)
        self.path.mkdir(parents=True, exist_ok=True)
        note = f"# Python passed these in place of what is named here: {', '.join(self.from_python)}\n\n"
        (self.path / "config.toml").write_text(note + text if self.from_python else text, encoding="utf-8")
        (self.path / "metrics.jsonl").touch()

    def on_step(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        if self.config.run.save_rollouts:
            lines = (_rollout(index, group, sample) for index, group in enumerate(groups) for sample in group.samples)
            (self.path / "rollouts").mkdir(exist_ok=True)
            (self.path / "rollouts" / f"step-{state.step:06d}.jsonl").write_text("".join(map(json_line, lines)))
        self.on_eval(state, metrics, groups)

    def on_eval(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json_line(metrics))

    def save(self, name: str, write: Callable[[Path], object]) -> None:
        """The folder `name` appears whole or not at all."""
        partial = self.path / f".{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        write(partial)
        partial.rename(self.path / name)

    def read_metrics(self) -> list[Metrics]:
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    def _earlier_contents(self) -> list[Path]:
        return [self.path / name for name in CONTENTS if (self.path / name).exists()]


def json_line(values: dict[str, Any]) -> str:
    """JSON has no NaN, so that becomes null. What it cannot hold at all becomes text."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in values.items()
    }
    return json.dumps(finite, default=str) + "\n"


def _rollout(index: int, group: Group, sample: Sample) -> dict[str, Any]:
    return {
        "group": index,
        "source": group.prompt.source,
        "prompt_ids": group.prompt.ids,
        "completion_ids": sample.ids,
        "logprobs": sample.logprobs,
        "completion": sample.text,
        "finish_reason": sample.finish_reason,
        "reward": sample.reward,
        "rewards": sample.rewards,
        "advantage": sample.advantage,
        "weight_version": sample.weight_version,
        **({"extras": sample.extras} if sample.extras else {}),
    }
