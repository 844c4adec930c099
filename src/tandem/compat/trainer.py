"""`GRPOTrainer`: TRL's constructor and methods around Tandem's loop."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import TrainOutput

from tandem import api
from tandem.compat import models, unmapped
from tandem.compat.batches import batching
from tandem.compat.config import GRPOConfig
from tandem.compat.events import Events
from tandem.compat.flow import Flow
from tandem.compat.translate import in_trl_terms, native_config
from tandem.errors import InputError, did_you_mean
from tandem.inputs import Inputs, Supplied
from tandem.job import Job
from tandem.model import loading, lora
from tandem.monitor.callback import Callbacks
from tandem.monitor.run_folder import RunFolder
from tandem.monitor.terminal import console, labelled, number
from tandem.rollout import Metrics

logger = logging.getLogger(__name__)

UNSUPPORTED_ARGUMENTS = ("optimizers", "quantization_config", "tools", "rollout_func", "environment_factory")
TRL_METHODS = ("compute_loss", "training_step", "create_optimizer", "create_scheduler", "get_train_dataloader", "log")


class GRPOTrainer:
    """Trains `model` in place, as TRL's trainer of the same name does. docs/trl.md says what differs."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        *,
        peft_config: Any = None,
        **unsupported: Any,
    ) -> None:
        self._name = models.name_of(model)
        self.args = GRPOConfig(f"{Path(self._name).name}-GRPO") if args is None else args
        _refuse_unsupported(type(self), self.args, unsupported)
        config = native_config(self.args, self._name)
        transformers.set_seed(self.args.seed % 2**32)  # for rewards that draw random numbers
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._rewards = models.as_rewards(reward_funcs, reward_processing_classes, self.args.reward_weights)
        with in_trl_terms():
            self.model, self.processing_class = models.load_policy(model, processing_class, peft_config, config)
        self._reference = models.reference(self.model, peft_config is not None) if self.args.beta else None
        self._events = Events(self.args, self.model, self.processing_class)
        for callback in callbacks or ():
            self.add_callback(callback)
        for notice in (*unmapped.notices(self.args), *models.notices(self.model, self.args)):
            logger.warning(notice)

    @property
    def state(self) -> Any:
        """A `transformers.TrainerState`, with `global_step` and `log_history`."""
        return self._events.state

    def add_callback(self, callback: Any) -> None:
        """A `transformers.TrainerCallback` or a `tandem.Callback`, as an instance or a class."""
        self._events.add(callback)

    def train(self, resume_from_checkpoint: Any = None) -> TrainOutput:
        """Train, and save the model in `output_dir`/model. An earlier run there moves to `output_dir`/previous."""
        self._check_trainable(resume_from_checkpoint)
        with in_trl_terms(), self._inputs(self.train_dataset, self.eval_dataset) as inputs:
            rows = len(inputs.train_rows or ())
            if rows < (prompts := batching(self.args).prompts):
                logger.warning(f"train_dataset has {rows} rows and a batch takes {prompts}, so prompts repeat in it.")
            inputs.config = native_config(self.args, self._name, rows)
            folder = RunFolder(inputs.config, from_python=inputs.supplied.names())
            folder.check_available(restart=True)
            job, callbacks = Job(inputs), self._events.native_callbacks
            held_out, job.eval_prompts = job.eval_prompts, ()  # TRL's options say when to evaluate, not the loop

            def evaluate() -> Metrics:
                if not held_out:
                    raise InputError("eval_dataset: is required, because a callback asked for an evaluation.")
                groups, metrics = job.sampler.evaluate(held_out, job.state)
                Callbacks([folder, *callbacks]).on_eval(job.state, {"step": job.state.step, **metrics}, groups)
                console().print(
                    labelled(f"eval at step {job.state.step}  ", f"reward {number(metrics['eval/reward'])}")
                )
                return self._events.log_evaluation(metrics)

            flow = Flow(self._events, rows, evaluate)
            api.run(job, folder, [*callbacks, flow])
        self.model.zero_grad()  # frees the gradients
        return TrainOutput(self.state.global_step, flow.summary["train_loss"], flow.summary)

    def evaluate(self, eval_dataset: Any = None, *, metric_key_prefix: str = "eval") -> Metrics:
        """Sample from the model as it is now, and return `eval_reward` and the other metrics of the samples."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise InputError("eval_dataset: is required. Pass it to GRPOTrainer or to evaluate().")
        with in_trl_terms(), self._inputs(None, dataset) as inputs:
            job = Job(inputs)
            state = replace(job.state, global_step=self.state.global_step, epoch=self.state.epoch or 0.0)
            _, metrics = job.sampler.evaluate(job.eval_prompts, state)
        return self._events.log_evaluation(metrics, metric_key_prefix)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Write the tokenizer and the model, or only its adapters if it has any. By default, into `args.output_dir`."""
        folder = Path(output_dir or str(self.args.output_dir)).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        if lora.has_adapters(self.model):
            self.model.save_pretrained(str(folder))
            self.processing_class.save_pretrained(folder)
        else:
            loading.save_model(self.model, self.processing_class, folder)

    def _inputs(self, train_data: Any, eval_data: Any) -> Inputs:
        if isinstance(eval_data, Mapping) and "prompt" not in eval_data:
            raise InputError("eval_dataset: several sets are not supported. Pass one, and the others to evaluate().")
        supplied = Supplied(self._rewards, train_data, eval_data, self.model, self.processing_class, self._reference)
        return Inputs(native_config(self.args, self._name), supplied, needs="eval" if train_data is None else "train")

    def _check_trainable(self, resume_from_checkpoint: Any) -> None:
        if resume_from_checkpoint:
            raise InputError("resume_from_checkpoint: is not supported. Pass the saved model as `model` instead.")
        if self.train_dataset is None:
            raise InputError("train_dataset: is required to train.")
        if self.eval_dataset is None and (self.args.eval_strategy != "no" or self.args.eval_on_start):
            raise InputError("eval_dataset: is required by eval_strategy and eval_on_start. Pass it, or remove them.")
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise InputError("model: all its weights are frozen. Load saved adapters with is_trainable=True.")


def _refuse_unsupported(trainer: type, args: Any, arguments: dict[str, Any]) -> None:
    if not isinstance(args, GRPOConfig):
        raise InputError(f"args: should be a tandem.GRPOConfig, not a {type(args).__module__}.{type(args).__name__}.")
    for name, value in arguments.items():
        if name not in UNSUPPORTED_ARGUMENTS:
            known = ("reward_funcs", "train_dataset", "eval_dataset", "processing_class", "peft_config", "callbacks")
            hint = " Use processing_class." if name == "tokenizer" else did_you_mean(name, known)
            raise InputError(f"{name}: GRPOTrainer has no such argument.{hint}")
        if value not in (None, (None, None), []):
            raise InputError(f"{name}: is not supported. Remove it.")
    for name in (*TRL_METHODS, "_compute_loss", "_prepare_inputs", "_generate_and_score_completions"):
        if hasattr(trainer, name):
            raise InputError(f"{trainer.__name__}.{name}: overriding it is not supported; it would never be called.")
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise InputError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but GRPOTrainer runs in one process, so each would train its "
            "own copy. Start the script with `python`, and multiply gradient_accumulation_steps by that number."
        )
    if args.use_cpu and torch.cuda.is_available():
        raise InputError('use_cpu: Tandem uses the GPU that it sees. Hide it with CUDA_VISIBLE_DEVICES="".')
