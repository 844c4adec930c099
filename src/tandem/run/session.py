"""The second phase of a start: builds the parts of a run from its inputs, and hands each what it needs."""

import datetime
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from tandem.algorithm.advantages import Advantages
from tandem.algorithm.custom_loss import loss_for
from tandem.data import Encoder, Mix, MixedPrompts, PromptStream, prompt_limit, stream_of
from tandem.data.chat_file import with_chat_template
from tandem.errors import InputError, if_out_of_memory
from tandem.model import loading
from tandem.model.build import processor_of
from tandem.model.processor import Processor
from tandem.model.teacher import check_teacher
from tandem.monitor.callback import Callback, Callbacks
from tandem.monitor.progress import Progress
from tandem.monitor.trackers import trackers
from tandem.monitor.warnings import Warnings
from tandem.plan.micro_batch import micro_batch_tokens
from tandem.rollout.agents.runner import AgentRunner
from tandem.rollout.agents.trajectory import Limits
from tandem.rollout.evaluation import evaluate
from tandem.rollout.pipeline import Pipeline
from tandem.rollout.sampler import Sampler
from tandem.rollout.token_scorers import Hints, TokenScorer
from tandem.run import loop
from tandem.run.checkpoints import Checkpoint
from tandem.run.divergence import DivergenceCheck
from tandem.run.evaluation import Evaluator
from tandem.run.folder import MODEL_SETTINGS, RunFolder
from tandem.run.inputs import NO_REWARD, Inputs, initial_state
from tandem.run.plateau import ScheduleFeed
from tandem.run.saver import Saver, restore
from tandem.run.steps import Run
from tandem.system import interrupts, status
from tandem.system.storage import write_folder
from tandem.trainer.learner import Learner
from tandem.trainer.schedule import Schedule
from tandem.types import Batch, Generator, Group, Metrics, Placement, Prompt, TrainerState

logger = logging.getLogger(__name__)

EMPTY_PROMPT = Prompt([], [{"role": "user", "content": ""}])  # for an environment that sets the tasks itself


@dataclass(frozen=True)
class RunControls:
    """What a callback can make a running loop do."""

    evaluate: Callable[[], Metrics]  # evaluate the present weights
    save: Callable[[], None]  # after a step: return once its checkpoint is on the disk
    learner: Learner


# Makes a callback that chooses when to evaluate, in place of `run.eval_every`.
EvaluationSchedule = Callable[[RunControls], Callback]


class Session:
    """The tokenizer, the prompts and the model, loaded. The weights come last, after all that could be a mistake."""

    def __init__(
        self, inputs: Inputs, placement: Placement, cleanup: ExitStack, started: datetime.datetime | None = None
    ) -> None:
        """`cleanup` ends what it starts. `started` is the run's first start, for chat templates that print the date."""
        config = inputs.config
        supplied = inputs.supplied
        self.inputs = inputs
        self.placement = placement
        tokenizer = loading.load_tokenizer(config.model) if supplied.tokenizer is None else supplied.tokenizer
        is_loaded_here = supplied.tokenizer is None and inputs.has_images
        self._has_other_template = is_loaded_here and loading.take_processor_template(tokenizer, config.model)
        self.tokenizer = with_chat_template(tokenizer, config.data)
        architecture = loading.load_architecture(config.model) if supplied.model is None else supplied.model.config
        self.context = config.generator.usable_context(loading.context_length(architecture))
        self.vocabulary = getattr(architecture.get_text_config(), "vocab_size", math.inf)
        self.started = started or datetime.datetime.now().astimezone()
        processor = (
            Processor(config.model, architecture)
            if supplied.model is None
            else processor_of(supplied.model, config.model)
        )
        self.encoder = Encoder(self.tokenizer, config.data, self.started, processor)
        self.encoder.obstacle = self.encoder.obstacle or _obstacle_to_images(inputs)
        self.train_prompts = self._prompts(inputs.train_rows, "train") or [EMPTY_PROMPT]
        self.eval_prompts = self._prompts(inputs.eval_rows, "eval")
        self.state = initial_state(config, len(self.train_prompts))
        self.runner = self._open_runner(cleanup)
        if inputs.needs == "train":
            Schedule(config.optimizer, self.state.max_steps)  # these check what the user gave them
            loss_for(config.algorithm, config.has_token_advantages)
        teacher_weight = config.teacher.weight if config.teacher else 0.0
        self.advantages = Advantages(config.algorithm, inputs.scorer.weights, teacher_weight)
        hints = self._checked_teacher()
        inputs.scorer.compute_like(config.model)
        images = not self.encoder.obstacle
        with if_out_of_memory("loading the model", "Raise trainer.parallel.shard; `tandem plan` shows what fits."):
            self.learner = Learner(
                config, self.tokenizer, supplied.model, supplied.reference_model, self._end_of_turn(), images
            )
        self.encoder.obstacle = self.encoder.obstacle or self.learner.obstacle_to_images
        if self.encoder.obstacle and inputs.has_images:
            raise InputError(f"The data has images, which cannot be shown to the model: {self.encoder.obstacle}")
        # Only now, because stock operations need more memory than the exact kernels.
        self.learner.set_micro_batch_tokens(micro_batch_tokens(self.learner.config, architecture, supplied.model))
        self.config = self.learner.config
        self.teacher = TokenScorer(self.learner, "teacher", prompt_for=hints) if config.teacher else None

    @contextmanager
    def sampling(self, folder: Path) -> Iterator[Sampler]:
        """Start the generator for the length of the block. Servers keep their logs and weights in `folder`."""
        with closing(self._open_generator(folder)) as generator:
            rollout_func = self.inputs.supplied.rollout_func
            yield Sampler(
                self.config.rollout,
                self.config.run.seed,
                generator,
                rollout_func(self.learner) if rollout_func else self.runner,
                self.tokenizer,
                self.inputs.scorer,
                self.vocabulary,
            )

    def evaluate(self, sampler: Sampler, state: TrainerState) -> tuple[list[Group], Metrics]:
        """Sample and score the held-out prompts with the published weights."""
        return evaluate(sampler, self.eval_prompts, self.config.eval, state, self.teacher)

    def train_stream(self) -> PromptStream:
        """The training prompts in the run's order, from the first."""
        return stream_of(self.train_prompts, self.config.data.shuffle, self.config.run.seed)

    def check_can_train(self, schedule: EvaluationSchedule | None) -> None:
        """Refuse the settings that do not suit the loaded model and data. It comes before the run folder changes."""
        evaluates = self.eval_prompts and (schedule or self.config.run.eval_every)
        if self.config.optimizer.follows_evaluations and not evaluates:
            raise InputError("optimizer.schedule: this one follows evaluations. Set data.eval and run.eval_every.")
        if self.config.rollout.group_size == 1 and any(self.inputs.scorer.weights.values()):
            logger.warning(
                "rollout.group_size is 1, so only the teacher is learnt from. Raise it to learn from rewards."
            )
        if self.config.model.train_vision and not self.learner.policy.trains_tower:
            reason = self.encoder.obstacle or "lora.target_modules names no layer of the tower. Add one, or unset it."
            raise InputError(f"model.train_vision: the vision tower would not be trained, because {reason}")
        if self.config.algorithm.sync_ref_model and self.learner.has_adapters:
            raise InputError(
                "algorithm.sync_ref_model: cannot be used with LoRA, whose reference has no weights of its own. "
                "Remove it, or train all the weights."
            )

    def train(
        self,
        folder: RunFolder,
        checkpoint: Checkpoint | None,
        callbacks: Sequence[Callback],
        schedule: EvaluationSchedule | None = None,
    ) -> None:
        """Run the loop, from the checkpoint if there is one, and save the model in the run folder."""
        config = self.config
        state = self.state
        learner = self.learner
        stream = self.train_stream()
        ready: list[Batch] = []
        self._save_settings(folder.path / MODEL_SETTINGS)
        learner.begin_training(state.max_steps)
        check = DivergenceCheck(learner)
        if checkpoint:
            stream.position, ready = restore(checkpoint, folder, state, learner, check)
            logger.warning(f"Continuing the run in {folder.path} after step {state.step}.")

        with ExitStack() as stack:
            stack.enter_context(interrupts.caught())
            sampler = stack.enter_context(self.sampling(folder.path))
            pipeline = stack.enter_context(
                closing(Pipeline(sampler, learner, self._token_scorers(), self.advantages, stream, state, ready))
            )
            progress = stack.enter_context(Progress(self.config))
            listeners = [progress, *stack.enter_context(self._monitoring(folder)), *callbacks]
            saver = Saver(
                state,
                learner,
                pipeline,
                folder,
                check,
                every=config.run.checkpoint_every,
                updates_per_step=config.algorithm.updates_per_step,
            )
            evaluator = Evaluator(
                config.eval,
                partial(self.evaluate, sampler),
                sampler.generator,
                learner,
                folder,
                check,
                every=config.run.eval_every,
                is_scheduled=bool(self.eval_prompts) and schedule is None,
                sets_learning_rate=config.optimizer.follows_evaluations,
            )
            run = Run(state, learner, pipeline, folder, saver, evaluator, Callbacks(listeners))
            if schedule:
                controls = RunControls(partial(_evaluate_now, run), partial(saver.save, asked=True), learner)
                listeners.append(schedule(controls))
            with saver.saving_on_failure():
                with run.running():
                    loop.train(state, run, pipeline, learner)
                check.require_sound(state.step)
                self._save_model(folder, sampler.generator)
        progress.show_outcome(folder.model_dir)

    @status.doing("checking the prompts")
    def _prompts(self, rows: Mix | None, purpose: Literal["train", "eval"]) -> Sequence[Prompt]:
        if rows is None:
            return ()
        return MixedPrompts(rows, self.encoder, prompt_limit(self.inputs.config, self.context, purpose))

    def _open_runner(self, cleanup: ExitStack) -> AgentRunner:
        inputs = self.inputs
        rollout = inputs.config.rollout
        limits = Limits(rollout.max_turns, self.context or math.inf, self.vocabulary, inputs.config.data)
        runner = AgentRunner(inputs.agent_code, rollout, self.encoder, limits, inputs.scorer.asks_for_environments)
        cleanup.callback(runner.close)
        if not runner.check() and inputs.needs and not inputs.scorer.names and not inputs.config.teacher:
            raise InputError(f"{NO_REWARD} Or give the environment a method `get_reward`.")
        return runner

    def _checked_teacher(self) -> Hints | None:
        """Check the teacher's tokens before any weights load, and return what adds its hints."""
        config = self.inputs.config
        if config.teacher_model:
            check_teacher(config.teacher_model, self.tokenizer, self.vocabulary)
        if not (config.teacher and config.teacher.hint_column):
            return None
        return Hints(config.teacher.hint_column, self.encoder)

    def _token_scorers(self) -> list[TokenScorer]:
        algorithm = self.config.algorithm
        reference = TokenScorer(self.learner, "reference", is_frozen=not algorithm.sync_ref_model)
        return [*([reference] if algorithm.beta else []), *([self.teacher] if self.teacher else [])]

    def _end_of_turn(self) -> frozenset[int]:
        """The token that ends a reply to a chat. A base model's own stop tokens often lack it."""
        opened = [prompts for prompts in (self.train_prompts, self.eval_prompts) if isinstance(prompts, MixedPrompts)]
        has_chats = any(prompts.has_chats for prompts in opened) if opened else self.encoder.is_chat("")
        token = self.encoder.chat.end_of_turn_id if has_chats or self.inputs.agent_code else None
        return frozenset() if token is None else frozenset({token})

    def _open_generator(self, folder: Path) -> Generator:
        if self.placement.generation == "shared" and self.config.generator.spec.native:
            return self.learner.shared_generator()
        from tandem.servers.pool import ServerPool  # a run without servers starts sooner without their libraries

        episodes = bool(self.inputs.agent_code)
        return ServerPool(self.config, self.placement, self.learner, folder.absolute() / "servers", episodes=episodes)

    @contextmanager
    def _monitoring(self, folder: RunFolder) -> Iterator[list[Callback]]:
        """The warnings and the trackers, which go on from the records of the steps that are done."""
        history = folder.rewind(self.state.step)
        with trackers(self.inputs.config, folder.path, folder.record.id, self.state.step, history) as tracking:
            warnings = Warnings(self.learner.is_exact, self.config.model.dtype, history)
            optimizer = self.config.optimizer
            follows = optimizer.follows_evaluations
            feeds = [ScheduleFeed(self.learner, optimizer.schedule_metric, self.state, history)] if follows else []
            history.clear()  # that of a long run is large
            yield [warnings, *feeds, *tracking]

    def _save_settings(self, folder: Path) -> None:
        """Keep what `tandem export` could not learn from the starting model's files."""
        from_python = {"model", "tokenizer"}.intersection(self.inputs.supplied.names())
        has_other_template = self.config.data.chat_template or self._has_other_template
        differs = from_python or has_other_template or self.learner.adds_stop_tokens
        if self.config.run.keep_checkpoints and (differs or folder.exists()):
            write_folder(folder, self.learner.save_settings)

    def _save_model(self, folder: RunFolder, generator: Generator) -> None:
        generator.sleep()
        self.learner.release_memory()
        if self.learner.has_adapters:
            write_folder(folder.path / "adapter", self.learner.save_adapter)
        write_folder(folder.model_dir, self.learner.save_model)
        folder.finish(self.state.step)


def _obstacle_to_images(inputs: Inputs) -> str | None:
    """Say why the run shows no images, whatever its model. None if its data has some, or its code may bring some."""
    generator = inputs.config.generator
    if not generator.spec.native:
        return f'Tandem sends none to {generator.engine}. Set generator.engine = "builtin".'
    if inputs.supplied.rollout_func:
        return "a rollout_func makes only token ids. Use tools instead."
    is_live = inputs.train_rows and any(part.live for part in inputs.train_rows.parts)
    if inputs.has_images or is_live or inputs.agent_code:
        return None
    return "the run has no images, and no tool that could bring any."


def _evaluate_now(run: Run) -> Metrics:
    """Evaluate for a callback, which may ask between two updates of a step, when the trainer needs its memory back."""
    metrics = run.evaluate()
    run.rollouts.sleep()
    return metrics
