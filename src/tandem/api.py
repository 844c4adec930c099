"""`tandem.train`: a whole run, from a config to a saved model."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandem.config.files import load_config
from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.inputs import Inputs, Supplied
from tandem.monitor.callback import Callback, Callbacks
from tandem.monitor.progress import Progress
from tandem.monitor.run_folder import RunFolder
from tandem.monitor.warnings import Warnings
from tandem.rewards.scorer import Reward
from tandem.rollout import Metrics

if TYPE_CHECKING:
    from tandem.job import Job

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    run_dir: Path
    model_dir: Path  # for `from_pretrained`
    metrics: list[Metrics]  # the lines of metrics.jsonl


def train(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    *,
    rewards: Sequence[Callable[..., Any] | Reward] | Callable[..., Any] | None = None,
    dataset: Any = None,
    eval_dataset: Any = None,
    callbacks: Sequence[Callback] = (),
    restart: bool = False,
) -> Result:
    """Train a model and save it in the run folder.

    `rewards`, `dataset` and `eval_dataset` take the place of the config's. `restart` moves an earlier run in the same
    folder aside.
    """
    config = load_config(config)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise InputError(f"callbacks: {callback!r} is not an instance of a tandem.Callback subclass.")
    supplied = Supplied(None if rewards is None else _as_rewards(rewards), dataset, eval_dataset)
    folder = RunFolder(config, from_python=supplied.names())
    with Inputs(config, supplied, needs="train") as inputs:
        if not restart and folder.holds_this_run_finished():
            logger.warning(f"{folder.path} holds a finished run of this config. To train again, pass --restart.")
        else:
            folder.check_available(restart)
            from tandem.job import Job  # only now, so that mistakes are reported before PyTorch loads

            run(Job(inputs), folder, callbacks)
    return Result(folder.path, folder.model_dir, folder.read_metrics())


def run(job: "Job", folder: RunFolder, callbacks: Sequence[Callback]) -> None:
    from tandem import loop
    from tandem.model.loading import save_model
    from tandem.model.lora import has_adapters
    from tandem.threads import threads

    model = job.policy.model
    folder.begin(job.resolved_config())
    with threads(job.config.run.threads), Progress(job.config) as progress:
        monitors = [folder, progress, Warnings(exact=job.policy.mode.kernels.EXACT)]
        loop.train(job, Callbacks([*monitors, *callbacks]))
    if has_adapters(model):
        folder.save("adapter", model.save_pretrained)
    folder.save("model", lambda path: save_model(model, job.tokenizer, path))
    progress.show_outcome(folder.model_dir)


def _as_rewards(rewards: Any) -> list[Reward]:
    listed = rewards if isinstance(rewards, Sequence) and not isinstance(rewards, str) else [rewards]
    return [reward if isinstance(reward, Reward) else Reward(reward) for reward in listed]
