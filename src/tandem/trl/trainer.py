"""`GRPOTrainer`: TRL's constructor and methods around Tandem's loop."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers import trainer_pt_utils
from transformers.trainer_utils import TrainOutput

from tandem.config.files import load_config
from tandem.config.schema import Config
from tandem.data.mix import NamedSets
from tandem.errors import InputError, did_you_mean
from tandem.launch import ranks
from tandem.model import loading, lora
from tandem.model.sharding.placeholders import weights_of
from tandem.model.towers import resume_towers
from tandem.run.inputs import Supplied, prepare
from tandem.run.start import open_sampler, open_session, start_or_resume
from tandem.trainer import export
from tandem.trl import generation, hub, models, sharding, unmapped, vllm
from tandem.trl.accelerator import NoSuchMember
from tandem.trl.arguments import agent_code, allow_padding, without_earlier_trainer
from tandem.trl.batches import batching
from tandem.trl.checkpoints import OutputDir
from tandem.trl.config import GRPOConfig
from tandem.trl.events import Events
from tandem.trl.names import naming_options
from tandem.trl.options import MIRRORED
from tandem.trl.rewards import in_trl_convention, reward_name
from tandem.trl.rollout_func import RolloutFunction
from tandem.trl.trackers import tracker_callbacks
from tandem.trl.training import Training
from tandem.trl.translate import native_config
from tandem.types import Metrics

if TYPE_CHECKING:
    from tandem.run.session import RunControls

logger = logging.getLogger(__name__)

OWN_LOOP = "Tandem has its own loop, loss, sampling and optimizer, which the options of GRPOConfig set"
# The main steps that TRL's trainer adds to those of `transformers.Trainer`.
TRL_STEPS = (
    *("_calculate_rewards", "_compute_loss", "_generate", "_generate_and_score_completions", "_generate_single_turn"),
    *("_get_per_token_logps_and_entropies", "get_gamma_weights", "get_high_entropy_mask", "get_off_policy_mask"),
)
# Scripts call these, so a subclass may add them.
CALLED_BY_SCRIPTS = ("predict", "hyperparameter_search", "get_learning_rates", "num_examples")


class GRPOTrainer:
    """Trains `model` in place, as TRL's trainer of the same name does. docs/trl.md says what differs."""

    is_deepspeed_enabled = False  # whatever the options say, neither library runs
    is_fsdp_enabled = False
    # These need nothing but `args`, `model`, `state` and `is_world_process_zero`.
    log_metrics = trainer_pt_utils.log_metrics
    save_metrics = trainer_pt_utils.save_metrics
    save_state = trainer_pt_utils.save_state
    get_num_trainable_parameters = trainer_pt_utils.get_num_trainable_parameters
    metrics_format = staticmethod(trainer_pt_utils.metrics_format)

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
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Callable[..., Any] | None = None,
        environment_factory: Any = None,
        **unsupported: Any,
    ) -> None:
        ranks.claim_rank()
        self._training: Any = None  # the `Training`, while `train` runs
        # Private in TRL, but it is how scripts add their own numbers to the log.
        self._metrics: dict[str, dict[str, list[float]]] = {"train": defaultdict(list), "eval": defaultdict(list)}
        model = without_earlier_trainer(model)
        self._name = models.name_of(model)
        self.args = GRPOConfig(f"{Path(self._name).name}-GRPO") if args is None else args
        _refuse_unsupported(type(self), self.args, unsupported)
        self.accelerator = self.args.distributed_state
        # A built-in server can run the trainer's model only if the config describes the whole model.
        self._processor = processing_class if hasattr(processing_class, "image_processor") else None
        self._servable = peft_config is None and not isinstance(model, torch.nn.Module) and not self._processor
        self._loads_tokenizer = processing_class is None
        self._four_bits = models.quantization(model, self.args, quantization_config)
        self._commit = models.newest_commit(model, self.args)
        config = self._config()
        transformers.set_seed(self.args.seed % 2**32)  # for rewards that draw random numbers
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.tools = list(tools or ())
        self.rollout_func = rollout_func
        if rollout_func is not None and (tools or environment_factory):
            raise InputError("rollout_func: it makes the samples itself. Remove it, or tools and environment_factory.")
        self._agent_code = agent_code(self.tools, environment_factory, self.args.tool_threads)
        self._rollout_func = rollout_func and partial(RolloutFunction, rollout_func, self)
        if not reward_funcs and environment_factory is None:
            raise InputError("reward_funcs: at least one reward function or model is required.")
        rewards = models.as_rewards(reward_funcs, reward_processing_classes, self.args.reward_weights)
        self.reward_funcs = [reward.function for reward in rewards]
        self.reward_func_names = [reward_name(reward.function) for reward in rewards]
        self.reward_processing_classes = [reward.tokenizer for reward in rewards]
        self.reward_weights = torch.tensor([reward.weight for reward in rewards], dtype=torch.float64)
        with naming_options():
            self._dtype = models.saved_dtype(model, self.args, config)
            self.model, self.processing_class = models.load_policy(model, processing_class, peft_config, config)
        models.remember_dtype(self.model, self._dtype)
        allow_padding(self.processing_class, loaded_here=processing_class is None)
        self.ref_model = models.reference(self.model, peft_config is not None) if self.args.beta else None
        self.model_wrapped = self.model
        self.callback_handler = Events(self.args, self.model, self.processing_class)
        self._hub = hub.Hub(self.args)
        trackers = tracker_callbacks(self.args, self._write_model) if self.is_world_process_zero() else ()
        for callback in (*trackers, *(callbacks or ())):
            self.add_callback(callback)
        if self.is_world_process_zero():
            for source in (unmapped, generation, vllm, sharding):
                for notice in source.notices(self.args):
                    logger.warning(notice)
            for notice in models.notices(self.model, self.args, peft_config, self._four_bits):
                logger.warning(notice)
            if self.args.push_to_hub:
                with hub.only_warning():  # now, so that it is not first heard of after the run
                    self.init_hf_repo()
        self.callback_handler.fire("on_init_end")

    @property
    def state(self) -> Any:
        """A `transformers.TrainerState`, with `global_step` and `log_history`."""
        return self.callback_handler.state

    @property
    def control(self) -> Any:
        """The `transformers.TrainerControl` that the callbacks share."""
        return self.callback_handler.control

    @property
    def is_in_train(self) -> bool:
        """Whether `train` is running."""
        return self._training is not None

    @property
    def hub_model_id(self) -> str | None:
        """The full name of the repository on the Hub, once it has been made."""
        return self._hub.repo_id

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        """Train, and save the model in `output_dir`/model. An earlier run there moves aside, unless it is resumed."""
        self._check_trainable(trial)
        if self._followed():
            return TrainOutput(0, 0.0, {})
        supplied = self._supplied(self.train_dataset, self.eval_dataset)
        with (
            naming_options(),
            self._leading(),
            prepare(self._config(), supplied, needs="train") as (inputs, processes),
        ):
            parts = inputs.train_rows.parts if inputs.train_rows else ()
            if self.args.max_steps < 0 and any(part.live and not part.live.has_epochs for part in parts):
                raise InputError("max_steps: is required, because train_dataset has no length to count epochs by.")
            rows = len(inputs.train_rows or ()) or batching(self.args).prompts * self.args.max_steps
            if rows < (prompts := batching(self.args).prompts):
                logger.warning(f"train_dataset has {rows} rows and a batch takes {prompts}, so prompts repeat in it.")
            config = self._config(rows)  # the run's length depends on the rows
            if inputs.train_rows and inputs.train_rows.has_images and models.trains_vision(self.model):
                config = config.with_model(train_vision=True)
            if inputs.has_images and self._loads_tokenizer:
                loading.take_processor_template(self.processing_class, config.model)
            sized = replace(inputs, config=config)
            folder = OutputDir(sized.config, resume_from_checkpoint, has_newest_commit=bool(self._commit))

            def schedule(run: "RunControls") -> Training:
                self._training = Training(self, folder, rows, run)
                return self._training

            try:
                start_or_resume(sized, processes, folder, self.callback_handler.native_callbacks, schedule)
                summary = self._training.summary
            except BaseException:
                if self._training:
                    self._training.on_interruption()
                raise
            finally:
                self._training = None
        return TrainOutput(self.state.global_step, summary["train_loss"], summary)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Metrics:
        """Sample from the model as it is now, and return `eval_reward` and the other metrics of the samples."""
        if isinstance(eval_dataset, str) and eval_dataset in _sets_of(self.eval_dataset):
            eval_dataset = self.eval_dataset[eval_dataset]
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise InputError("eval_dataset: is required. Pass it to GRPOTrainer or to evaluate().")
        if self._training and dataset is self.eval_dataset:
            return self._log_evaluation(self._training.run.evaluate(), dataset, metric_key_prefix)
        if self._training and self.accelerator.num_processes > 1:
            raise InputError("evaluate: with several processes, a callback can evaluate only on eval_dataset.")
        if self._followed():
            return {}
        with (
            naming_options(),
            self._leading(),
            open_sampler(self._config(), "eval", self._supplied(None, dataset)) as (session, sampler),
        ):
            state = replace(session.state, global_step=self.state.global_step, epoch=self.state.epoch or 0.0)
            _, metrics = session.evaluate(sampler, state)
        return self._log_evaluation(metrics, dataset, metric_key_prefix)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Write the tokenizer and the model, or only its adapters if it has any. By default, into `args.output_dir`."""
        if self._followed():
            return
        self._write_model(Path(output_dir).expanduser() if output_dir else self._output_dir)
        if self.args.push_to_hub and self.hub_model_id and not _internal_call:
            if output_dir and Path(output_dir).expanduser().resolve() != self._output_dir.resolve():
                return  # what is uploaded is output_dir
            with hub.only_warning():
                self._upload("Model save", {})

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | Sequence[str] | None = None
    ) -> None:
        """Write README.md in `args.output_dir`."""
        if self.is_world_process_zero():
            name = model_name or Path(self.args.hub_model_id or self._output_dir.absolute()).name
            given = [tags] if isinstance(tags, str) else tags or ()
            own = getattr(self.model, "model_tags", None) or ()
            hub.write_model_card(self._output_dir, name, self._name, dataset_name, [*given, *own])

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Make the repository on the Hub, unless it exists."""
        if self.is_world_process_zero():
            self._hub.create(token, private)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save the model and a model card in `args.output_dir`, and upload them. `card` goes to `create_model_card`."""
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        return self._upload(commit_message, card, token=token, revision=revision, run_as_future=not blocking)

    def log(self, logs: Metrics, start_time: float | None = None) -> None:
        """Add an entry to `state.log_history`, and give it to the callbacks."""
        logs["epoch"] = self.state.epoch
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.callback_handler.fire("on_log", logs)

    def add_callback(self, callback: Any) -> None:
        """Add a `transformers.TrainerCallback` or a `tandem.Callback`, as an instance or a class."""
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        """Remove a callback, or the first of a class, and return it. None if there is none."""
        return self.callback_handler.pop_callback(callback)

    remove_callback = pop_callback

    def is_world_process_zero(self) -> bool:
        """Whether this is rank 0."""
        return self.accelerator.is_main_process

    def is_local_process_zero(self) -> bool:
        """Whether this is the first rank of its machine."""
        return self.accelerator.is_local_main_process

    def end(self) -> None:
        """Do nothing: each call of the trainer cleans up after itself."""

    def __getattr__(self, name: str) -> Any:
        if name in MIRRORED:
            return getattr(self.args, MIRRORED[name])
        raise NoSuchMember(f"trainer.{name}: there is no such member. If TRL has it, that is because {OWN_LOOP}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("optimizer", "lr_scheduler", "generation_config") and value is not None:
            raise InputError(f"trainer.{name}: setting it would have no effect, because {OWN_LOOP}.")
        if name in MIRRORED and "args" in vars(self):
            setattr(self.args, MIRRORED[name], value)
        else:
            super().__setattr__(name, value)

    @property
    def _output_dir(self) -> Path:
        return Path(str(self.args.output_dir)).expanduser()

    def _upload(self, message: str | None, card: dict[str, Any], **options: Any) -> Any:
        self.callback_handler.fire("on_push_begin")
        if card or not (self._output_dir / "README.md").exists():
            self.create_model_card(**card)
        hub.drop_local_base(self._output_dir / "README.md")
        self._hub.wait()
        return self._hub.upload(self._output_dir, message, **options)

    def _write_model(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        config = self._config()
        adapted = lora.has_adapters(self.model)

        tokenizer = models.tokenizer_of(self.processing_class)
        if tokenizer is not self.processing_class:
            self.processing_class.save_pretrained(folder)  # a processor; its tokenizer is written again below

        def write_with(learner: Any) -> None:
            learner.save_adapter(folder, portable=True) if adapted else learner.save_model(folder, self._dtype)

        if self._training:
            write_with(self._training.run.learner)
        elif config.trainer.parallel.processes > 1:
            with (
                self._leading(),
                prepare(config, self._supplied(None, None), needs=None) as (inputs, processes),
                open_session(inputs, processes) as session,
            ):
                write_with(session.learner)
        elif adapted:
            export.save_adapter(
                self.model, folder, weights_of(self.model), tokenizer, bases=self._output_dir, portable=True
            )
        else:
            export.save_model(self.model, tokenizer, folder, dtype=self._dtype)

    def _log_evaluation(self, metrics: Metrics, dataset: Any, prefix: str) -> Metrics:
        """Log an evaluation under TRL's names, and return the entry."""
        logs = {}
        for name, value in metrics.items():
            first, _, rest = name.removeprefix("eval/").partition("/")
            separator = "_" if first in _sets_of(dataset) else "/"
            logs[f"{prefix}_{first}{separator}{rest}" if rest else f"{prefix}_{first}"] = value
        logs |= {f"{prefix}_{name}": value for name, value in self._take_metrics("eval").items()}
        self.log(logs)
        self.callback_handler.fire("on_evaluate", logs)
        return logs

    def _take_metrics(self, mode: str) -> Metrics:
        """The means of what the script has added to `_metrics` since the last log."""
        added = self._metrics.get(mode, {}) if isinstance(self._metrics, dict) else {}  # a subclass may have its own
        means = {name: fmean(map(float, values)) for name, values in added.items() if values}
        added.clear()
        return means

    def _config(self, rows: int = 0) -> Config:
        config = ranks.fit_to_launcher(native_config(self.args, self._name, rows))
        if self._commit:
            config = config.with_model(revision=self._commit)
        if self._four_bits:
            config = config.with_model(quantize="nf4")
        if config.generator.spec.native and not self._servable:
            return load_config(config, {"generator.placement": "shared"})
        return config

    @contextmanager
    def _leading(self) -> Iterator[None]:
        """Lead the other ranks through one call."""
        try:
            with self.accelerator.leading():
                yield
        finally:
            resume_towers(self.model)

    def _followed(self) -> bool:
        """On a rank other than 0, do this rank's part of whatever rank 0 does in the same call."""
        if ranks.is_follower():
            ranks.follow(self.model, self.ref_model)
            resume_towers(self.model)
        return ranks.is_follower()

    def _supplied(self, train_data: Any, eval_data: Any) -> Supplied:
        functions = self.reward_funcs
        tokenizers = self.reward_processing_classes if any(self.reward_processing_classes) else None
        rewards = models.as_rewards(functions, tokenizers, list(self.reward_weights))
        return Supplied(
            [in_trl_convention(reward, lambda: self.state) for reward in rewards],
            train_data,
            NamedSets(eval_data) if _sets_of(eval_data) else eval_data,
            self.model,
            models.tokenizer_of(self.processing_class),
            self.ref_model,
            self._agent_code,
            self._rollout_func,
            self._processor,
        )

    def _check_trainable(self, trial: Any) -> None:
        if trial is not None:
            raise InputError("trial: there is no search of hyperparameters. Make one trainer for each trial.")
        has_environment = self._agent_code and callable(self._agent_code.environment)
        if self.train_dataset is None and not (has_environment and self.args.max_steps > 0):
            raise InputError("train_dataset: is required to train, unless there is one environment and max_steps.")
        if self.eval_dataset is None and (self.args.eval_strategy != "no" or self.args.eval_on_start):
            raise InputError("eval_dataset: is required by eval_strategy and eval_on_start. Pass it, or remove them.")
        loading.check_trainable(self.model)


def _sets_of(dataset: Any) -> list[str]:
    """The names in a dict of evaluation sets. A dict of columns has none."""
    return list(dataset) if isinstance(dataset, Mapping) and "prompt" not in dataset else []


def _refuse_unsupported(trainer: type, args: Any, arguments: dict[str, Any]) -> None:
    if not isinstance(args, GRPOConfig):
        raise InputError(f"args: should be a tandem.GRPOConfig, not a {type(args).__module__}.{type(args).__name__}.")
    for name, value in arguments.items():
        if name != "optimizers":
            known = ("reward_funcs", "train_dataset", "eval_dataset", "processing_class", "peft_config", "callbacks")
            hint = " Use processing_class." if name == "tokenizer" else did_you_mean(name, known)
            raise InputError(f"{name}: GRPOTrainer has no such argument.{hint}")
        if value not in (None, (None, None), []):
            raise InputError(f"{name}: is not supported. Remove it.")
    for name in sorted({*dir(trainer)} - {*dir(GRPOTrainer), *CALLED_BY_SCRIPTS}):
        if callable(getattr(trainer, name)) and (name in TRL_STEPS or hasattr(transformers.Trainer, name)):
            raise InputError(f"{trainer.__name__}.{name}: it would never be called, because {OWN_LOOP}.")
    if args.use_cpu and torch.cuda.is_available():
        raise InputError('use_cpu: Tandem uses the GPU that it sees. Hide it with CUDA_VISIBLE_DEVICES="".')
