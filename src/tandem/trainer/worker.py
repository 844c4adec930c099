"""What each rank does for the `Learner`. Every method is a command, so its arguments fit in JSON."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from tandem.config.schema import Config
from tandem.model.build import start_policy
from tandem.model.exact.selfcheck import transformers_logprobs
from tandem.model.reference import Reference
from tandem.trainer import state
from tandem.trainer.generation import GeneratorPart
from tandem.trainer.update import Trainer
from tandem.types import Metrics, from_plain, samples_of

Plain = list[dict[str, Any]]


class Worker:
    def __init__(self, settings: dict[str, Any], model: Any = None, reference_model: Any = None) -> None:
        self.config = Config.model_validate(settings)
        self.policy, self._reference_model = start_policy(self.config, model), reference_model
        self.generator: GeneratorPart | None = None
        self._gradients: Iterator[Metrics] = iter(())

    def tokens_processed(self) -> int:
        policies = [self.policy, *([self.generator.engine.policy] if self.generator else [])]
        own = sum(policy.tokens_processed for policy in policies if not policy.mesh.tensor.index)
        return sum(self.policy.mesh.from_ranks(own))

    def logprobs(self, plain: Plain, temperature: float) -> list[list[float]]:
        groups = from_plain(plain)
        found = self.policy.sample_logprobs(groups, temperature, self.config.trainer.micro_batch_tokens)
        return [found[sample] for sample in samples_of(groups)]

    def reference_logprobs(self, plain: Plain) -> list[list[float] | None]:
        groups = from_plain(plain)
        self.reference.annotate(groups, self.config.rollout.temperature, self.config.trainer.micro_batch_tokens)
        return [sample.reference_logprobs for sample in samples_of(groups)]

    def transformers_logprobs(self, plain: Plain, temperature: float) -> list[list[float]]:
        found = self.policy.spread.run(lambda: transformers_logprobs(self.policy.model, from_plain(plain), temperature))
        return list(found.values())

    def begin_training(self, total_updates: int) -> None:
        self.free_generator()
        if self.config.algorithm.beta:
            self.reference = Reference(self.policy, self._reference_model, offload=self.config.trainer.cpu_offload)
        self.trainer = Trainer(self.policy, self.config, total_updates)

    def begin_step(self, plain: Plain, version: int) -> None:
        self._gradients = self.trainer.gradients(from_plain(plain), version)

    def next_gradient(self) -> Metrics | None:
        self.free_generator()
        return next(self._gradients, None)

    def apply_gradient(self) -> Metrics:
        self.free_generator()
        return self.trainer.optimizer.step()

    def weight(self, name: str) -> Tensor:
        return self.policy.spread.whole(name)

    def save_state(self, folder: str) -> None:
        self.policy.mode.kernels.release_memory()
        state.save(self.trainer.optimizer, Path(folder))

    def load_state(self, folder: str, updates_done: int) -> None:
        self.free_generator()
        state.load(self.trainer.optimizer, Path(folder), updates_done)

    def open_generator(self, stop_ids: list[int]) -> None:
        self.generator = self.generator or GeneratorPart(self.config, self.policy, stop_ids)

    def take_tokenizer(self, files: dict[str, str]) -> None:
        assert self.generator is not None
        self.generator.take_tokenizer(files)

    def generate(self, requests: Plain, version: int) -> list[Plain]:
        assert self.generator is not None
        return self.generator.generate(requests, version)

    def release_memory(self) -> None:
        self.policy.mode.kernels.release_memory()
        self.policy.mesh.from_ranks(None)  # rank 0 returns only when all have

    def free_generator(self) -> None:
        if self.generator:
            self.generator.free()
