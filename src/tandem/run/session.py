"""The second phase of a start: builds the parts of a run from its inputs, and hands each what it needs."""

import datetime
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Literal

import torch

from tandem.config.schema import Config
from tandem.data import Encoder, Prompts, PromptStream, Rows, prompt_limit
from tandem.errors import if_out_of_memory
from tandem.model import loading
from tandem.model.gap import is_exact
from tandem.monitor.callback import Callback, Callbacks
from tandem.monitor.progress import Progress
from tandem.monitor.trackers import trackers
from tandem.monitor.warnings import Warnings
from tandem.rollout.pipeline import Pipeline
from tandem.rollout.sampler import Sampler
from tandem.run import loop
from tandem.run.checkpoints import Checkpoint
from tandem.run.divergence import DivergenceCheck
from tandem.run.evaluation import Evaluator
from tandem.run.folder import RunFolder
from tandem.run.inputs import Inputs
from tandem.run.recorder import Recorder
from tandem.run.saver import Saver, restore
from tandem.system import interrupts, status
from tandem.system.storage import write_folder
from tandem.trainer.learner import Learner
from tandem.types import Batch, Generator, Metrics, Placement, Prompt, TrainerState

logger = logging.getLogger(__name__)

# Makes a callback that chooses when to evaluate, in place of `run.eval_every`, given the function that evaluates now.
EvaluationSchedule = Callable[[Callable[[], Metrics]], Callback]


class Session:
    """The tokenizer, the prompts and the model, loaded. The weights come last, after all that could be a mistake."""

    def __init__(self, inputs: Inputs, placement: Placement, started: datetime.datetime | None = None) -> None:
        """`started` is the time of the run's first start, for chat templates that print the date. Unset: now."""
        config = inputs.config
        supplied = inputs.supplied
        self.inputs = inputs
        self.placement = placement
        self.tokenizer = loading.load_tokenizer(config.model) if supplied.tokenizer is None else supplied.tokenizer
        architecture = loading.load_architecture(config.model) if supplied.model is None else supplied.model.config
        self.context = loading.context_length(architecture)
        self.vocabulary = getattr(architecture.get_text_config(), "vocab_size", math.inf)
        self.started = started or datetime.datetime.now().astimezone()
        self.encoder = Encoder(self.tokenizer, config.data, self.started)
        self.train_prompts = self._prompts(inputs.train_rows, "train")
        self.eval_prompts = self._prompts(inputs.eval_rows, "eval")
        self.state = _initial_state(config, len(self.train_prompts))
        with if_out_of_memory("loading the model", "Raise trainer.parallel.shard; `tandem plan` shows what fits."):
            self.learner = Learner(
                config, self.tokenizer, supplied.model, supplied.reference_model, self._end_of_turn()
            )

        mode = self.learner.mode
        self.is_exact = is_exact(config, mode)
        self.config = config.with_model(  # with what `auto` came to on this machine
            kernels="exact" if mode.kernels.EXACT else "stock",
            dtype="bfloat16" if mode.dtype == torch.bfloat16 else "float32",
        )

    @contextmanager
    def sampling(self, folder: Path) -> Iterator[Sampler]:
        """Start the generator for the length of the block. Servers keep their logs and weights in `folder`."""
        with closing(self._open_generator(folder)) as generator:
            yield Sampler(self.config, generator, self.tokenizer, self.inputs.scorer, self.vocabulary)

    def train_stream(self) -> PromptStream:
        """The training prompts in the run's order, from the first."""
        return PromptStream(self.train_prompts, self.config.data.shuffle, self.config.run.seed)

    def train(
        self,
        folder: RunFolder,
        checkpoint: Checkpoint | None,
        callbacks: Sequence[Callback],
        schedule: EvaluationSchedule | None = None,
    ) -> None:
        """Run the loop, from the checkpoint if there is one, and save the model in the run folder."""
        state = self.state
        learner = self.learner
        stream = self.train_stream()
        ready: list[Batch] = []
        learner.begin_training(state.max_steps)
        check = DivergenceCheck(learner)
        if checkpoint:
            stream.position, ready = restore(checkpoint, folder, state, learner, check)
            logger.warning(f"Continuing the run in {folder.path} after step {state.step}.")

        with ExitStack() as stack:
            stack.enter_context(interrupts.caught())
            sampler = stack.enter_context(self.sampling(folder.path))
            pipeline = stack.enter_context(closing(Pipeline(sampler, learner, stream, state, ready)))
            progress = stack.enter_context(Progress(self.config))
            listeners = [progress, *stack.enter_context(self._monitoring(folder)), *callbacks]
            if schedule:
                listeners.append(schedule(lambda: _evaluate_now(pipeline, recorder)))
            saver = Saver(state, learner, pipeline, folder, check)
            evaluator = Evaluator(self.eval_prompts, sampler, learner, folder, check, scheduled=schedule is None)
            recorder = Recorder(state, learner, folder, saver, evaluator, Callbacks(listeners))
            with saver.saving_on_failure():
                loop.train(state, pipeline, learner, recorder)
                check.require_sound(state.step)
                self._save_model(folder, sampler.generator)
        progress.show_outcome(folder.model_dir)

    @status.doing("checking the prompts")
    def _prompts(self, rows: Rows | None, purpose: Literal["train", "eval"]) -> Sequence[Prompt]:
        config = self.inputs.config
        if rows is None:
            return ()
        return Prompts(rows, self.tokenizer, config.data, prompt_limit(config, self.context, purpose), self.encoder)

    def _end_of_turn(self) -> frozenset[int]:
        """The token that ends a reply to a chat. A base model's own stop tokens often lack it."""
        opened = [prompts for prompts in (self.train_prompts, self.eval_prompts) if isinstance(prompts, Prompts)]
        has_chats = any(prompts.has_chats for prompts in opened) if opened else self.encoder.is_chat("")
        token = self.encoder.chat.end_of_turn_id if has_chats else None
        return frozenset() if token is None else frozenset({token})

    def _open_generator(self, folder: Path) -> Generator:
        if self.placement.generation == "shared" and self.config.generator.spec.native:
            return self.learner.shared_generator()
        from tandem.servers.pool import ServerPool  # a run without servers starts sooner without their libraries

        return ServerPool(self.config, self.placement, self.learner, folder.absolute() / "servers")

    @contextmanager
    def _monitoring(self, folder: RunFolder) -> Iterator[list[Callback]]:
        """The warnings and the trackers, which go on from the records of the steps that are done."""
        history = folder.rewind(self.state.step)
        with trackers(self.inputs.config, folder.path, folder.record.id, self.state.step, history) as tracking:
            warnings = Warnings(self.is_exact, self.config.model.dtype, history)
            history.clear()  # that of a long run is large
            yield [warnings, *tracking]

    def _save_model(self, folder: RunFolder, generator: Generator) -> None:
        generator.sleep()
        self.learner.release_memory()
        if self.learner.has_adapters:
            write_folder(folder.path / "adapter", self.learner.save_adapter)
        write_folder(folder.model_dir, self.learner.save_model)
        folder.finish(self.state.step)


def _initial_state(config: Config, prompts: int) -> TrainerState:
    run = config.run
    updates_per_step = config.algorithm.updates_per_step
    steps = run.steps or math.ceil(round((run.epochs or 1) * prompts / config.rollout.prompts_per_step, 9)) or 1
    updates = run.updates or steps * updates_per_step
    return TrainerState(total_steps=math.ceil(updates / updates_per_step), max_steps=updates)


def _evaluate_now(pipeline: Pipeline, recorder: Recorder) -> Metrics:
    """A callback may ask between two updates of a step, when the generator is asleep or has older weights."""
    pipeline.publish()
    metrics = recorder.evaluate()
    pipeline.generator.sleep()
    return metrics
