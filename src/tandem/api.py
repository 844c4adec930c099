"""`tandem.train`: a whole run, from a config to a saved model."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tandem.config.files import load_config
from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.launch import ranks, slurm
from tandem.launch.cluster.head import Head
from tandem.launch.cluster.membership import Membership
from tandem.launch.cluster.node import take_part
from tandem.launch.devices import leaves_layout_open
from tandem.launch.hardware import this_machine
from tandem.monitor.callback import Callback
from tandem.monitor.trackers import check_trackers_installed
from tandem.rewards.scorer import Reward
from tandem.rollout.agents.loading import AgentCode
from tandem.run.folder import RunFolder, read_log
from tandem.run.identity import Identity, model_digests
from tandem.run.inputs import Supplied, open_inputs, prepare
from tandem.run.start import is_finished, start_or_resume
from tandem.servers.checks import check_generator, check_settings
from tandem.system.heavy_imports import heavy_imports
from tandem.system.lock import locked
from tandem.types import Metrics


@dataclass(frozen=True)
class Result:
    """What `train` has made."""

    run_dir: Path
    model_dir: Path  # for `from_pretrained`
    metrics: list[Metrics]  # the lines of metrics.jsonl


def train(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    *,
    rewards: Sequence[Callable[..., Any] | Reward] | Callable[..., Any] | None = None,
    dataset: Any = None,
    eval_dataset: Any = None,
    agent: Callable[..., Any] | None = None,
    callbacks: Sequence[Callback] = (),
    restart: bool = False,
    accept_changes: bool = False,
) -> Result:
    """Train a model and save it in the run folder, or go on with the run that is there.

    `rewards`, `dataset`, `eval_dataset` and `agent` take the place of the config's. `restart` moves an earlier run
    aside, and `accept_changes` goes on with it although its config, data or rewards have changed.
    """
    config = load_config(config)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise InputError(f"callbacks: {callback!r} is not an instance of a tandem.Callback subclass.")
    if agent is not None and (config.rollout.tools or config.rollout.environment):
        raise InputError("agent: an agent calls its own tools. Remove it, or rollout.tools and rollout.environment.")
    code = None if agent is None else AgentCode(agent)
    supplied = Supplied(None if rewards is None else _as_rewards(rewards), dataset, eval_dataset, agent_code=code)
    folder = RunFolder(config, restart=restart, accept_changes=accept_changes)

    def run_the_loop(placed: Config, head: Head | None = None) -> None:
        own_folder = RunFolder(placed, restart=restart, accept_changes=accept_changes)
        with prepare(own_folder.pinned_config(), supplied, "train", head) as (inputs, processes):
            start_or_resume(inputs, processes, own_folder, callbacks)

    if membership := Membership.find(config):
        take_part(
            membership,
            model_digests(config.model),
            lambda placed, head: run_the_loop(_on_the_cluster(config, placed, restart), head),
        )
    elif ranks.is_follower():
        ranks.follow()
    elif slurm.should_submit(config):
        _submit(config, supplied.names() + ["callbacks"] * bool(callbacks), folder)
    else:
        run_the_loop(_on_every_gpu(ranks.fit_to_launcher(config), restart))
    return Result(folder.path, folder.model_dir, read_log(folder.path))


def _on_every_gpu(config: Config, restart: bool) -> Config:
    """Choose a layout over this machine's GPUs, if the config leaves that open."""
    if not leaves_layout_open(config, here := this_machine()):
        return config
    with heavy_imports():
        from tandem.plan.arrangement import with_default_layout

    return with_default_layout(config, here, resumes=not restart)


def _on_the_cluster(config: Config, placed: Config, restart: bool) -> Config:
    """Choose between replicas and shards over a cluster's GPUs, if the config leaves that open."""
    if not (here := this_machine()).gpus:
        return placed
    with heavy_imports():
        from tandem.plan.arrangement import with_cluster_layout

    return with_cluster_layout(config, placed, here, resumes=not restart)


def _submit(config: Config, from_python: list[str], folder: RunFolder) -> None:
    if from_python:
        raise InputError(f"slurm: a job cannot be given Python objects ({', '.join(from_python)}). Name files instead.")
    check_trackers_installed(config)
    (check_settings if config.slurm and config.slurm.setup else check_generator)(config)  # set-up may bring the engine
    with open_inputs(folder.pinned_config(), Supplied(), needs="train") as inputs:
        identity = Identity.of(inputs)
    with locked(folder.path):
        if is_finished(folder, folder.earlier_run(identity), identity):
            return
    slurm.submit(config, ["--restart"] * folder.restart + ["--accept-changes"] * folder.accept_changes)


def _as_rewards(rewards: Any) -> list[Reward]:
    listed = rewards if isinstance(rewards, Sequence) and not isinstance(rewards, str) else [rewards]
    return [reward if isinstance(reward, Reward) else Reward(reward) for reward in listed]
