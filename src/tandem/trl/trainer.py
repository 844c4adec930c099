"""`GRPOTrainer`: TRL's constructor and methods around Tandem's loop."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import TrainOutput

from tandem.config.files import load_config
from tandem.config.schema import Config
from tandem.errors import InputError, did_you_mean
from tandem.launch import ranks
from tandem.model import loading, lora
from tandem.rollout.agents.loading import AgentCode
from tandem.run.folder import RunFolder
from tandem.run.inputs import Supplied, prepare
from tandem.run.start import open_sampler, open_session, start_or_resume
from tandem.trainer import export
from tandem.trl import models, services, unmapped
from tandem.trl.batches import batching
from tandem.trl.config import GRPOConfig
from tandem.trl.events import Events
from tandem.trl.flow import Flow
from tandem.trl.rollout_func import RolloutFunction
from tandem.trl.translate import in_trl_terms, native_config
from tandem.types import Metrics

logger = logging.getLogger(__name__)

UNSUPPORTED_ARGUMENTS = ("optimizers", "quantization_config")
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
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Callable[..., Any] | None = None,
        environment_factory: Any = None,
        **unsupported: Any,
    ) -> None:
        ranks.claim_rank()
        self._name = models.name_of(model)
        self.args = GRPOConfig(f"{Path(self._name).name}-GRPO") if args is None else args
        _refuse_unsupported(type(self), self.args, unsupported)
        # A built-in server can run the trainer's model only if the config describes the whole model.
        self._servable = peft_config is None and not isinstance(model, torch.nn.Module)
        config = self._config()
        transformers.set_seed(self.args.seed % 2**32)  # for rewards that draw random numbers
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        if rollout_func is not None and (tools or environment_factory):
            raise InputError("rollout_func: it makes the samples itself. Remove it, or tools and environment_factory.")
        self._agent_code = AgentCode(None, list(tools or ()), environment_factory) or None
        self._source = rollout_func and partial(RolloutFunction, rollout_func, self)
        if not reward_funcs and environment_factory is None:
            raise InputError("reward_funcs: at least one reward function or model is required.")
        self._rewards = models.as_rewards(reward_funcs, reward_processing_classes, self.args.reward_weights)
        with in_trl_terms():
            self.model, self.processing_class = models.load_policy(model, processing_class, peft_config, config)
        self._reference = models.reference(self.model, peft_config is not None) if self.args.beta else None
        self._events = Events(self.args, self.model, self.processing_class)
        for callback in callbacks or ():
            self.add_callback(callback)
        notices = (*unmapped.notices(self.args), *services.notices(self.args), *models.notices(self.model, self.args))
        for notice in () if ranks.is_follower() else notices:
            logger.warning(notice)

    @property
    def state(self) -> Any:
        """A `transformers.TrainerState`, with `global_step` and `log_history`."""
        return self._events.state

    def add_callback(self, callback: Any) -> None:
        """A `transformers.TrainerCallback` or a `tandem.Callback`, as an instance or a class."""
        self._events.add(callback)

    def train(self, resume_from_checkpoint: Any = None) -> TrainOutput:
        """Train, and save the model in `output_dir`/model. An earlier run there moves aside, unless it is resumed."""
        self._check_trainable()
        resume = self._resumes(resume_from_checkpoint)
        if self._followed():
            return TrainOutput(0, 0.0, {})
        supplied, flows = self._supplied(self.train_dataset, self.eval_dataset), list[Flow]()
        with in_trl_terms(), prepare(self._config(), supplied, needs="train") as (inputs, hardware):
            rows = len(inputs.train_rows or ()) or batching(self.args).prompts * self.args.max_steps
            if rows < (prompts := batching(self.args).prompts):
                logger.warning(f"train_dataset has {rows} rows and a batch takes {prompts}, so prompts repeat in it.")
            sized = replace(inputs, config=self._config(rows))  # the run's length depends on the rows

            def schedule(evaluate: Callable[[], Metrics]) -> Flow:
                flows.append(Flow(self._events, rows, lambda: self._evaluate_in_run(evaluate)))
                return flows[0]

            folder = RunFolder(sized.config, restart=not resume)
            start_or_resume(sized, hardware, folder, self._events.native_callbacks, schedule)
        self.model.zero_grad()  # frees the gradients
        return TrainOutput(self.state.global_step, flows[0].summary["train_loss"], flows[0].summary)

    def evaluate(self, eval_dataset: Any = None, *, metric_key_prefix: str = "eval") -> Metrics:
        """Sample from the model as it is now, and return `eval_reward` and the other metrics of the samples."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise InputError("eval_dataset: is required. Pass it to GRPOTrainer or to evaluate().")
        if self._followed():
            return {}
        with in_trl_terms(), open_sampler(self._config(), "eval", self._supplied(None, dataset)) as (session, sampler):
            state = replace(session.state, global_step=self.state.global_step, epoch=self.state.epoch or 0.0)
            _, metrics = sampler.evaluate(session.eval_prompts, state)
        return self._events.log_evaluation(metrics, metric_key_prefix)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Write the tokenizer and the model, or only its adapters if it has any. By default, into `args.output_dir`."""
        if self._followed():
            return
        folder, config = Path(output_dir or str(self.args.output_dir)).expanduser(), self._config()
        folder.mkdir(parents=True, exist_ok=True)
        adapted = lora.has_adapters(self.model)
        if config.trainer.parallel.processes > 1:
            with (
                prepare(config, self._supplied(None, None), needs=None) as (inputs, hardware),
                open_session(inputs, hardware) as session,
            ):
                (session.learner.save_adapter if adapted else session.learner.save_model)(folder)
        elif adapted:
            self.model.save_pretrained(str(folder))
        else:
            export.save_model(self.model, self.processing_class, folder)
        self.processing_class.save_pretrained(folder)

    def _config(self, rows: int = 0) -> Config:
        config = ranks.fit_to_launcher(native_config(self.args, self._name, rows))
        if config.generator.spec.native and not self._servable:
            return load_config(config, {"generator.placement": "shared"})
        return config

    def _followed(self) -> bool:
        """On a rank other than 0, do this rank's part of whatever rank 0 does in the same call."""
        if ranks.is_follower():
            ranks.follow(self.model, self._reference)
        return ranks.is_follower()

    def _supplied(self, train_data: Any, eval_data: Any) -> Supplied:
        if isinstance(eval_data, Mapping) and "prompt" not in eval_data:
            raise InputError("eval_dataset: several sets are not supported. Pass one, and the others to evaluate().")
        models = self.model, self.processing_class, self._reference
        return Supplied(self._rewards, train_data, eval_data, *models, self._agent_code, self._source)

    def _evaluate_in_run(self, evaluate: Callable[[], Metrics]) -> Metrics:
        if self.eval_dataset is None:
            raise InputError("eval_dataset: is required, because a callback asked for an evaluation.")
        return self._events.log_evaluation(evaluate())

    def _resumes(self, checkpoint: Any) -> bool:
        saved = sorted(Path(str(self._config().run.dir)).glob("checkpoints/step-*"))
        if checkpoint and (not saved or (checkpoint is not True and Path(checkpoint).resolve() != saved[-1])):
            raise InputError(
                f"resume_from_checkpoint: pass True, to go on from the newest checkpoint in {self.args.output_dir}."
                + ("" if saved else " There is none yet, so remove it.")
            )
        return bool(checkpoint)

    def _check_trainable(self) -> None:
        has_environment = self._agent_code and callable(self._agent_code.environment)
        if self.train_dataset is None and not (has_environment and self.args.max_steps > 0):
            raise InputError("train_dataset: is required to train, unless there is one environment and max_steps.")
        if self.eval_dataset is None and (self.args.eval_strategy != "no" or self.args.eval_on_start):
            raise InputError("eval_dataset: is required by eval_strategy and eval_on_start. Pass it, or remove them.")
        loading.check_trainable(self.model)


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
    if args.use_cpu and torch.cuda.is_available():
        raise InputError('use_cpu: Tandem uses the GPU that it sees. Hide it with CUDA_VISIBLE_DEVICES="".')
