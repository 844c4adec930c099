"""`tandem.train`: a whole run, from a config to a saved model."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandem.config.files import load_config
from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.launch import ranks, slurm
from tandem.monitor.callback import Callback
from tandem.monitor.trackers import check_trackers_installed
from tandem.rewards.scorer import Reward
from tandem.run.folder import RunFolder
from tandem.run.identity import Identity
from tandem.run.inputs import Inputs, Supplied
from tandem.run.record import Record
from tandem.run.startup import Startup, starting
from tandem.servers.checks import check_generator, check_settings
from tandem.system.lock import locked
from tandem.types import Metrics

if TYPE_CHECKING:
    from tandem.run.training import Conductor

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
    accept_changes: bool = False,
) -> Result:
    """Train a model and save it in the run folder, or go on with the run that is there.

    `rewards`, `dataset` and `eval_dataset` take the place of the config's. `restart` moves an earlier run aside, and
    `accept_changes` goes on with it although its config, data or rewards have changed.
    """
    config = ranks.fit_to_launcher(load_config(config))
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise InputError(f"callbacks: {callback!r} is not an instance of a tandem.Callback subclass.")
    supplied = Supplied(None if rewards is None else _as_rewards(rewards), dataset, eval_dataset)
    folder = RunFolder(config, restart=restart, accept_changes=accept_changes)
    if ranks.is_follower():
        ranks.follow()
    elif slurm.should_submit(config):
        _submit(config, supplied.names() + ["callbacks"] * bool(callbacks), folder)
    else:
        with starting(config, supplied, needs="train") as startup:
            train_in(folder, startup, callbacks)
    return Result(folder.path, folder.model_dir, folder.read_metrics())


def train_in(
    folder: RunFolder, startup: Startup, callbacks: Sequence[Callback], conductor: "Conductor | None" = None
) -> None:
    """A model that Python supplied gets the weights of a finished run too, so that run is opened all the same."""
    config, identity = startup.inputs.config, Identity.of(startup.inputs)
    check_trackers_installed(config)
    with locked(folder.path):
        earlier = folder.earlier_run(identity)
        if startup.inputs.supplied.model is None and _is_finished(folder, earlier, identity):
            return
        checkpoint = folder.checkpoint_of(earlier)
        if earlier is not None and not folder.accept_changes:  # what `auto` came to at the start still holds
            resolved = earlier.identity.config.model
            config.model.dtype = resolved.dtype
            config.model.kernels = "stock" if resolved.kernels == "stock" else config.model.kernels
        job = startup.load()
        from tandem.run.training import run  # only now, so that mistakes are reported before PyTorch loads

        folder.begin(replace(identity, config=job.resolved_config()), earlier, startup.inputs.supplied.names())
        run(job, startup.placement, folder, checkpoint, callbacks, conductor)


def _is_finished(folder: RunFolder, earlier: Record | None, identity: Identity) -> bool:
    if earlier is None or not earlier.is_finished(identity) or not folder.model_dir.is_dir():
        return False
    logger.warning(
        f"{folder.path} holds a finished run, which ended at step {earlier.finished_step}. "
        "Raise run.steps to go on with it, or pass --restart to train again."
    )
    return True


def _submit(config: Config, from_python: list[str], folder: RunFolder) -> None:
    if from_python:
        raise InputError(f"slurm: a job cannot be given Python objects ({', '.join(from_python)}). Name files instead.")
    check_trackers_installed(config)
    (check_settings if config.slurm and config.slurm.setup else check_generator)(config)  # set-up may bring the engine
    with Inputs(config, Supplied(), needs="train") as inputs:
        identity = Identity.of(inputs)
    with locked(folder.path):
        if _is_finished(folder, folder.earlier_run(identity), identity):
            return
    slurm.submit(config, ["--restart"] * folder.restart + ["--accept-changes"] * folder.accept_changes)


def _as_rewards(rewards: Any) -> list[Reward]:
    listed = rewards if isinstance(rewards, Sequence) and not isinstance(rewards, str) else [rewards]
    return [reward if isinstance(reward, Reward) else Reward(reward) for reward in listed]
