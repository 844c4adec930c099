"""What each rank does for the `Learner`. Every method is a command that all ranks carry out together."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.model.build import start_policy
from tandem.model.lora import has_adapters
from tandem.model.policy import Policy
from tandem.model.quantization import quantized_by
from tandem.model.reference import reference_for
from tandem.model.selfcheck import transformers_logprobs
from tandem.model.sharding.limits import NEEDS_ADAPTERS
from tandem.ranks.channel import together
from tandem.system.memory import trim_heap
from tandem.trainer import state
from tandem.trainer.moving_reference import MovingReference
from tandem.trainer.update import Trainer
from tandem.types import Group, Metrics, samples_of

Logprobs = list[list[float]]  # of each sample's sampled tokens, in the order of the samples


class Worker:
    """One rank's part of the model, and of its training once that has begun."""

    def __init__(self, config: Config, model: Any = None, reference_model: Any = None) -> None:
        self.config = config
        self.policy = start_policy(config, model)
        self.counted_policies = [self.policy]  # whose tokens count as processed
        self.reference: Policy | None = None
        self._reference_model = reference_model
        self._trainer: Trainer | None = None
        self._gradients: Iterator[Metrics] = iter(())

    @property
    def trainer(self) -> Trainer:
        """The update and its optimizer."""
        assert self._trainer is not None, "begin_training comes first"
        return self._trainer

    def begin_training(self, total_updates: int) -> None:
        algorithm = self.config.algorithm
        if quantized_by(self.policy.model) and not has_adapters(self.policy.model):
            raise together(InputError(NEEDS_ADAPTERS))
        if algorithm.beta:
            self.reference = reference_for(
                self.policy,
                self._reference_model,
                offload=self.config.trainer.cpu_offload,
                moves=algorithm.sync_ref_model,
            )
        self._trainer = Trainer(self.policy, self.config, total_updates)
        if self.reference and algorithm.sync_ref_model:
            self._trainer.optimizer.moving_reference = MovingReference(self.reference.sharded, algorithm)

    def begin_step(self, groups: Sequence[Group], version: int) -> None:
        self._gradients = self.trainer.gradients(groups, version)

    def next_gradient(self) -> Metrics | None:
        return next(self._gradients, None)

    def apply_gradient(self) -> Metrics:
        return self.trainer.optimizer.step()

    def free_gradients(self) -> None:
        self.trainer.optimizer.free_gradients()
        if self.policy.device.type == "cpu" and has_adapters(self.policy.model):
            trim_heap()  # their gradients and sums are too small for the kernels' pool, and leave holes

    def observe_evaluation(self, score: float) -> None:
        self.trainer.optimizer.schedule.observe(score)

    def logprobs(self, groups: Sequence[Group], temperature: float) -> Logprobs:
        return self._logprobs(self.policy, groups, temperature)

    def reference_logprobs(self, groups: Sequence[Group]) -> Logprobs:
        assert self.reference is not None
        return self._logprobs(self.reference, groups, self.config.rollout.temperature)

    def transformers_logprobs(self, groups: Sequence[Group], temperature: float) -> Logprobs:
        found = self.policy.sharded.run(lambda: transformers_logprobs(self.policy.model, groups, temperature))
        return list(found.values())

    def count_tokens_processed(self) -> int:
        own = sum(policy.tokens_processed for policy in self.counted_policies if not policy.mesh.tensor.index)
        return sum(self.policy.mesh.from_ranks(own))

    def weight(self, name: str) -> Tensor:
        return self.policy.sharded.whole(name)

    def largest_weight(self) -> float:
        pieces = [piece.detach() for piece in self.trainer.optimizer.pieces.values() if piece.numel()]
        ends = [abs(float(end)) for piece in pieces for end in piece.aminmax()]
        own = max((math.inf if math.isnan(end) else end for end in ends), default=0.0)
        return max(self.policy.mesh.from_ranks(own))

    def save_state(self, folder: Path) -> None:
        self.policy.mode.kernels.release_memory()
        state.save(self.trainer.optimizer, folder)

    def snapshot_state(self, most_bytes: float) -> Callable[[Path], None] | None:
        self.policy.mode.kernels.release_memory()
        return state.snapshot(self.trainer.optimizer, most_bytes)

    def load_state(self, folder: Path, updates_done: int) -> None:
        state.load(self.trainer.optimizer, folder, updates_done)

    def release_memory(self) -> None:
        self.policy.mode.kernels.release_memory()
        self.policy.mesh.from_ranks(None)  # rank 0 returns only when all have

    def _logprobs(self, policy: Policy, groups: Sequence[Group], temperature: float) -> Logprobs:
        found = policy.sample_logprobs(groups, temperature, self.config.trainer.token_budget)
        return [found[sample] for sample in samples_of(groups)]
