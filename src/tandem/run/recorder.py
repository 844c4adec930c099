"""What surrounds the algorithm in the loop: the counters, the records, evaluation, checkpoints and callbacks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tandem.monitor.callback import Callback
from tandem.rollout.metrics import average
from tandem.run.evaluation import Evaluator
from tandem.run.folder import RunFolder
from tandem.run.saver import Saver
from tandem.system.interrupts import deferred, raise_if_received
from tandem.trainer.learner import Learner
from tandem.types import Batch, Metrics, TrainerState


class Recorder:
    """Keeps the run folder and the callbacks up to date with the loop."""

    def __init__(
        self,
        state: TrainerState,
        learner: Learner,
        folder: RunFolder,
        saver: Saver,
        evaluator: Evaluator,
        callback: Callback,
    ) -> None:
        self.state = state
        self.learner = learner
        self.folder = folder
        self.saver = saver
        self.evaluator = evaluator
        self.callback = callback

    def start(self) -> None:
        """Tell the callbacks that the loop begins."""
        self.callback.on_start(self.state)

    def checkpoint_if_due(self) -> None:
        """Between two steps: act on a signal that has come, and save on schedule."""
        raise_if_received()
        state = self.state
        config = self.folder.config
        # If the length cuts the next step short, a run that is made longer must take that step again.
        no_whole_step_is_left = state.max_steps - state.global_step < config.algorithm.updates_per_step
        self.saver.collect(within=0)
        if state.finished or no_whole_step_is_left or state.step % config.run.checkpoint_every == 0:
            self.saver.save(in_background=not state.finished)

    def evaluate_if_due(self) -> None:
        """Evaluate before the first step, after the last, and on schedule."""
        if self.evaluator.is_due(self.state):
            self.evaluate()

    def evaluate(self) -> Metrics:
        """Evaluate the published weights now, and record the result."""
        groups, metrics = self.evaluator.evaluate(self.state)
        line = {"step": self.state.step, **metrics}
        if self.learner.config.optimizer.follows_evaluations:
            line["global_step"] = self.state.global_step
        with deferred():
            self.folder.record_evaluation(line, groups)
            self.callback.on_eval(self.state, line, groups)
        return metrics

    @contextmanager
    def step(self) -> Iterator["Step"]:
        """One step. A signal that comes while its weights are changing takes effect at the end of the block."""
        with ExitStack() as deferrals:
            yield Step(self, deferrals)

    def end(self) -> None:
        """Save the last state, which an evaluation may have changed, and tell the callbacks."""
        self.saver.save()
        self.callback.on_end(self.state)


class Step:
    """Records one step: each of its updates, and then the whole."""

    def __init__(self, run: Recorder, deferrals: ExitStack) -> None:
        self._run = run
        self._deferrals = deferrals
        self._updates: list[Metrics] = []
        self._tokens_before = run.learner.count_tokens_processed()

    def begin_changing_weights(self) -> None:
        """Hold back signals and forbid checkpoints, because the weights will be ahead of the records."""
        self._deferrals.enter_context(deferred())
        self._run.saver.weights_are_ahead = True

    def record_update(self, batch: Batch, metrics: Metrics) -> None:
        """Count one optimizer update."""
        state = self._run.state
        if not self._updates:
            state.epoch = batch.epoch
            state.num_input_tokens_seen += batch.tokens
        state.global_step += 1
        self._updates.append(metrics)
        self._run.callback.on_update(state, batch.metrics | metrics)

    def record(self, batch: Batch, timings: Metrics) -> None:
        """Write the step's metrics and samples. From then on a checkpoint is safe again."""
        run = self._run
        state = run.state
        state.step += 1
        progress = {
            "epoch": state.epoch,
            "num_tokens": state.num_input_tokens_seen,
            "tokens_processed": run.learner.count_tokens_processed() - self._tokens_before,
        }
        line = {"step": state.step, **batch.metrics, **average(self._updates), **progress, **timings}
        run.folder.record_step(line, batch.groups)
        run.saver.finish_step(len(self._updates))
        run.callback.on_step(state, line, batch.groups)
