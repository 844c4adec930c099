"""Builds the parts of a run from its inputs. Weights load last, after everything that could be a mistake."""

import math
from collections.abc import Sequence

import torch

from tandem.config.schema import Config
from tandem.data import Prompts, Rows
from tandem.errors import InputError
from tandem.generator.builtin import BuiltinGenerator
from tandem.generator.completion import Stops
from tandem.generator.interface import Generator
from tandem.inputs import Inputs
from tandem.model import loading, lora
from tandem.model.policy import Policy
from tandem.model.selfcheck import choose_mode
from tandem.rollout import Prompt, TrainerState
from tandem.sampler import Sampler


class Job:
    def __init__(self, inputs: Inputs) -> None:
        config, supplied = inputs.config, inputs.supplied
        self.config, self.reference_model, model = config, supplied.reference_model, supplied.model
        self.tokenizer = loading.load_tokenizer(config.model) if supplied.tokenizer is None else supplied.tokenizer
        self.context = loading.context_length(
            loading.load_architecture(config.model) if model is None else model.config
        )
        self.train_prompts = self._prompts(inputs.train_rows, "rollout", config.rollout.max_new_tokens)
        eval_limit = (
            ("eval", config.eval.max_new_tokens)
            if config.eval.max_new_tokens
            else ("rollout", config.rollout.max_new_tokens)
        )
        self.eval_prompts = self._prompts(inputs.eval_rows, *eval_limit)
        self.state = _plan(config, len(self.train_prompts))

        model = loading.prepare(loading.load_model(config.model) if model is None else model)
        if config.lora:
            model = lora.add_adapters(model, lora.peft_config(config.lora), config.run.seed)
        mode = choose_mode(model, config.model)
        self.policy = Policy(model, mode, activation_checkpointing=config.trainer.activation_checkpointing)
        stops = Stops(loading.stop_token_ids(model, self.tokenizer), self.tokenizer)
        self.generator: Generator = BuiltinGenerator(self.policy, stops, config.generator)
        self.sampler = Sampler(config, self.generator, self.tokenizer, inputs.scorer)

    def resolved_config(self) -> Config:
        """The config, with what `auto` came to on this machine."""
        resolved, mode = self.config.model_copy(deep=True), self.policy.mode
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
    run, updates_per_step = config.run, config.algorithm.iterations * config.algorithm.updates_per_batch
    steps = run.steps or math.ceil(round((run.epochs or 1) * prompts / config.rollout.prompts_per_step, 9))
    updates = run.updates or steps * updates_per_step
    return TrainerState(total_steps=math.ceil(updates / updates_per_step), max_steps=updates)
