"""Estimates what a run writes to its folder."""

from dataclasses import dataclass

from tandem.config.schema import Config
from tandem.plan.memory import FLOAT
from tandem.plan.shape import ModelShape

PROMPT_TOKEN_BYTES = 11  # in rollouts/: its id and its text
SAMPLED_TOKEN_BYTES = 32  # and its log-probability


@dataclass(frozen=True)
class Disk:
    """The most that a run's folder holds, in bytes."""

    checkpoints: float
    model: float
    rollouts: float  # for samples that all reach `max_new_tokens`; of one step, unless `run.steps` is set
    weight_sync: float

    @property
    def total(self) -> float:
        return self.checkpoints + self.model + self.rollouts + self.weight_sync


def estimate_disk(config: Config, shape: ModelShape, *, has_servers: bool, shared: bool) -> Disk:
    """Estimate the run folder's size. `shared` says whether its servers, if any, are on the trainer's devices."""
    run = config.run
    rollout = config.rollout
    adapters = shape.adapter_parameters(config.lora)
    trained = FLOAT * (adapters or shape.parameters)
    checkpoint = trained * (3 + config.algorithm.sync_ref_model)  # with AdamW's two moments
    at_once = run.keep_checkpoints and run.keep_checkpoints + 1  # the oldest goes only when the next is whole
    if run.steps:
        at_once = min(at_once, -(-run.steps // run.checkpoint_every))
    sample = PROMPT_TOKEN_BYTES * shape.prompt_tokens + SAMPLED_TOKEN_BYTES * rollout.max_new_tokens
    samples = run.save_rollouts * (run.steps or 1) * rollout.prompts_per_step * rollout.group_size
    way = config.generator.weight_sync
    syncs_by_disk = has_servers and (way == "disk" or (way == "auto" and shared))
    return Disk(at_once * checkpoint, FLOAT * (shape.parameters + adapters), samples * sample, syncs_by_disk * trained)
