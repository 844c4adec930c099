"""Builds the parts of a run from its inputs. Weights load last, after everything that could be a mistake."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

import torch

from tandem.config.schema import Config
from tandem.data import Prompts, Rows, prompt_limit
from tandem.errors import if_out_of_memory
from tandem.model import loading
from tandem.model.gap import is_exact
from tandem.rollout.sampler import Sampler
from tandem.run.factory import open_generator
from tandem.run.inputs import Inputs
from tandem.trainer.learner import Learner
from tandem.types import Placement, Prompt, TrainerState


class Job:
    def __init__(self, inputs: Inputs) -> None:
        config, supplied = inputs.config, inputs.supplied
        self.config, self.scorer, model = config, inputs.scorer, supplied.model
        self.tokenizer = loading.load_tokenizer(config.model) if supplied.tokenizer is None else supplied.tokenizer
        architecture = loading.load_architecture(config.model) if model is None else model.config
        self.context = loading.context_length(architecture)
        self.vocabulary = getattr(architecture.get_text_config(), "vocab_size", math.inf)
        self.train_prompts = self._prompts(inputs.train_rows, "train")
        self.eval_prompts = self._prompts(inputs.eval_rows, "eval")
        self.state = _plan(config, len(self.train_prompts))
        with if_out_of_memory("loading the model", "Raise trainer.parallel.shard; `tandem plan` shows what fits."):
            self.learner = Learner(config, self.tokenizer, model, supplied.reference_model)

    @contextmanager
    def generating(self, placement: Placement, folder: Path) -> Iterator[None]:
        """Inside, there is a `generator` and a `sampler`. Servers keep their logs and weights in `folder`."""
        config = self.resolved_config()
        self.generator = open_generator(config, placement, self.learner, folder)
        with closing(self.generator):
            self.sampler = Sampler(config, self.generator, self.tokenizer, self.scorer, self.vocabulary)
            yield

    @property
    def is_exact(self) -> bool:
        return is_exact(self.config, self.learner.mode)

    def resolved_config(self) -> Config:
        """The config, with what `auto` came to on this machine."""
        resolved, mode = self.config.model_copy(deep=True), self.learner.mode
        resolved.model.kernels = "exact" if mode.kernels.EXACT else "stock"
        resolved.model.dtype = "bfloat16" if mode.dtype == torch.bfloat16 else "float32"
        return resolved

    def _prompts(self, rows: Rows | None, purpose: Literal["train", "eval"]) -> Sequence[Prompt]:
        if rows is None:
            return ()
        return Prompts(rows, self.tokenizer, self.config.data, prompt_limit(self.config, self.context, purpose))


def _plan(config: Config, prompts: int) -> TrainerState:
    run, updates_per_step = config.run, config.algorithm.updates_per_step
    steps = run.steps or math.ceil(round((run.epochs or 1) * prompts / config.rollout.prompts_per_step, 9))
    updates = run.updates or steps * updates_per_step
    return TrainerState(total_steps=math.ceil(updates / updates_per_step), max_steps=updates)
