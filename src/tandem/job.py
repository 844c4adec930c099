"""Builds the parts of a run from its inputs. Weights load last, after everything that could be a mistake."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from tandem.config.schema import Config
from tandem.data import Prompts, Rows
from tandem.errors import InputError, if_out_of_memory
from tandem.gap import is_exact
from tandem.generator.factory import open_generator
from tandem.inputs import Inputs
from tandem.model import loading
from tandem.placement import Placement
from tandem.rollout import Prompt, TrainerState
from tandem.sampler import Sampler
from tandem.trainer.learner import Learner


class Job:
    def __init__(self, inputs: Inputs) -> None:
        config, supplied = inputs.config, inputs.supplied
        self.config, self.scorer, model = config, inputs.scorer, supplied.model
        self.tokenizer = loading.load_tokenizer(config.model) if supplied.tokenizer is None else supplied.tokenizer
        architecture = loading.load_architecture(config.model) if model is None else model.config
        self.context = loading.context_length(architecture)
        self.vocabulary = getattr(architecture.get_text_config(), "vocab_size", math.inf)
        self.train_prompts = self._prompts(inputs.train_rows, "rollout", config.rollout.max_new_tokens)
        eval_limit = (
            ("eval", config.eval.max_new_tokens)
            if config.eval.max_new_tokens
            else ("rollout", config.rollout.max_new_tokens)
        )
        self.eval_prompts = self._prompts(inputs.eval_rows, *eval_limit)
        self.state = _plan(config, len(self.train_prompts))
        with if_out_of_memory("loading the model", "Raise trainer.parallel.shard; `tandem plan` shows what fits."):
            self.learner = Learner(config, self.tokenizer, model, supplied.reference_model)

    @contextmanager
    def generating(self, placement: Placement, folder: Path) -> Iterator[None]:
        """Inside, there is a `generator` and a `sampler`. Servers keep their logs and weights in `folder`."""
        config = self.resolved_config()
        self.generator = open_generator(config, placement, self.learner, self.tokenizer, folder)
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

    def prompt_limit(self, section: str, new_tokens: int) -> int | None:
        """The longest prompt that the config allows and that leaves room for `new_tokens`."""
        if self.context is not None and new_tokens >= self.context:
            raise InputError(
                f"{section}.max_new_tokens: {new_tokens} leaves no room for a prompt in the model's context of "
                f"{self.context} tokens. Lower it."
            )
        limits = (self.config.data.max_prompt_tokens, self.context and self.context - new_tokens)
        return min(filter(None, limits), default=None)

    def _prompts(self, rows: Rows | None, section: str, new_tokens: int) -> Sequence[Prompt]:
        return (
            ()
            if rows is None
            else Prompts(rows, self.tokenizer, self.config.data, self.prompt_limit(section, new_tokens))
        )


def _plan(config: Config, prompts: int) -> TrainerState:
    run, updates_per_step = config.run, config.algorithm.updates_per_step
    steps = run.steps or math.ceil(round((run.epochs or 1) * prompts / config.rollout.prompts_per_step, 9))
    updates = run.updates or steps * updates_per_step
    return TrainerState(total_steps=math.ceil(updates / updates_per_step), max_steps=updates)
