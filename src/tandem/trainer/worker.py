"""What each rank does for the `Learner`. Every method is a command that all ranks carry out together."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from tandem.algorithm.updates import Update
from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.model.build import start_policy
from tandem.model.gap import is_exact
from tandem.model.lora import has_adapters
from tandem.model.quantization import quantized_by
from tandem.model.reference import reference_for
from tandem.model.selfcheck import transformers_logprobs
from tandem.model.sharding.limits import NEEDS_ADAPTERS
from tandem.model.tower import Tower
from tandem.ranks.channel import together
from tandem.system.memory import trim_heap
from tandem.trainer import state
from tandem.trainer.moving_reference import MovingReference
from tandem.trainer.optimizer import Optimizer
from tandem.trainer.update import Trainer
from tandem.types import Metrics, Tree, flatten

Logprobs = list[list[float]]  # of each row's sampled tokens, in the order of the rows


class Worker:
    """One rank's part of the model, and of its training once that has begun."""

    def __init__(self, config: Config, images: bool, model: Any = None, reference_model: Any = None) -> None:
        self.config = config
        self.policy = start_policy(config, model, images=images)
        self.counted_policies = [self.policy]  # whose tokens count as processed
        self.models = {"policy": self.policy}  # those that can score tokens, by name
        self._reference_model = reference_model
        self._is_skipped = False
        if teacher := config.teacher_model:
            frozen = config.model_copy(update={"model": teacher, "lora": None})
            self.models["teacher"] = start_policy(frozen, frozen=True, images=images)
        elif config.teacher:
            self.models["teacher"] = reference_for(self.policy, reference_model, offload=config.trainer.cpu_offload)

    def set_micro_batch_tokens(self, tokens: int) -> None:
        self.config = self.config.with_micro_batch_tokens(tokens)

    def begin_training(self, total_updates: int) -> None:
        config = self.config
        algorithm = config.algorithm
        policy = self.policy
        if quantized_by(policy.model) and not has_adapters(policy.model):
            raise together(InputError(NEEDS_ADAPTERS))
        if algorithm.beta and config.teacher and not config.teacher.name and not algorithm.sync_ref_model:
            self.models["reference"] = self.models["teacher"]  # both are the starting model
        elif algorithm.beta:
            self.models["reference"] = reference_for(
                policy, self._reference_model, offload=config.trainer.cpu_offload, moves=algorithm.sync_ref_model
            )
        self.optimizer = Optimizer(policy.sharded, policy.backend.kernels, config.optimizer, total_updates)
        if algorithm.beta and algorithm.sync_ref_model:
            self.optimizer.moving_reference = MovingReference(self.models["reference"].sharded, algorithm)
        self.trainer = Trainer(
            policy,
            algorithm,
            config.rollout.temperature,
            config.trainer.token_budget,
            is_exact=is_exact(config, policy.backend),
            has_token_advantages=config.has_token_advantages,
            is_builtin_engine=config.generator.spec.native,
        )

    def backward(self, update: Update) -> Metrics:
        self._is_skipped = update.is_skipped
        self.optimizer.zero_gradients()
        metrics = self.trainer.backward(update)
        for tower in self._changing_towers()[:1]:
            tower.backward()
        return metrics | {"grad_norm": self.optimizer.finish_gradients()}

    def optimizer_step(self) -> Metrics:
        metrics = self.optimizer.step(moves_weights=not self._is_skipped)
        for tower in self._changing_towers():
            tower.take_new_weights()
        return metrics

    def free_gradients(self) -> None:
        self.optimizer.free_gradients()
        if self.policy.device.type == "cpu" and has_adapters(self.policy.model):
            trim_heap()  # their gradients and sums are too small for the kernels' pool, and leave holes

    def observe_evaluation(self, score: float) -> None:
        self.optimizer.schedule.observe(score)

    def logprobs(self, trees: Sequence[Tree], temperature: float, model: str) -> Logprobs:
        longest = max((len(row.prompt) + len(row.ids) for row in flatten(trees)), default=0)
        if model == "teacher" and longest > (context := self.models[model].context or math.inf):
            fix = "Lower data.max_prompt_tokens or rollout.max_new_tokens, or shorten the hints."
            raise together(InputError(f"teacher: a sample has {longest} tokens, but its context is {context}. {fix}"))
        found = self.models[model].row_logprobs(trees, temperature, self.config.trainer.token_budget)
        return [found[row] for row in flatten(trees)]

    def transformers_logprobs(self, trees: Sequence[Tree], temperature: float) -> Logprobs:
        found = self.policy.sharded.run(lambda: transformers_logprobs(self.policy.model, trees, temperature))
        return list(found.values())

    def count_tokens_processed(self) -> int:
        own = sum(policy.tokens_processed for policy in self.counted_policies if not policy.mesh.tensor.index)
        return sum(self.policy.mesh.from_ranks(own))

    def weight(self, name: str) -> Tensor:
        return self.policy.sharded.whole(name)

    def largest_weight(self) -> float:
        pieces = [piece.detach() for piece in self.optimizer.pieces.values() if piece.numel()]
        ends = [abs(float(end)) for piece in pieces for end in piece.aminmax()]
        own = max((math.inf if math.isnan(end) else end for end in ends), default=0.0)
        return max(self.policy.mesh.from_ranks(own))

    def weights_checksum(self) -> str:
        return state.checksum(self.optimizer)

    def save_state(self, folder: Path) -> None:
        self.policy.backend.kernels.release_memory()
        state.save(self.optimizer, folder)

    def snapshot_state(self, most_bytes: float) -> Callable[[Path], None] | None:
        self.policy.backend.kernels.release_memory()
        return state.snapshot(self.optimizer, most_bytes)

    def load_state(self, folder: Path, updates_done: int) -> None:
        state.load(self.optimizer, folder, updates_done)
        for tower in self._changing_towers():
            tower.take_new_weights()

    def release_memory(self) -> None:
        self.policy.backend.kernels.release_memory()
        self.policy.mesh.from_ranks(None)  # rank 0 returns only when all have

    def _changing_towers(self) -> list[Tower]:
        """List the policy's tower if it is trained, and then that of a reference which follows it."""
        names = ["policy", "reference"] if self.optimizer.moving_reference else ["policy"]
        visions = [self.models[name].vision for name in names] if self.policy.trains_tower else []
        return [vision.tower for vision in visions if vision]
