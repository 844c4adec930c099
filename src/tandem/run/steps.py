"""All that surrounds the algorithm in the loop: signals, counters, records, checkpoints, evaluation and callbacks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tandem.monitor.callback import Callback
from tandem.rollout.metrics import average
from tandem.rollout.pipeline import Pipeline
from tandem.run.evaluation import Evaluator
from tandem.run.folder import RunFolder
from tandem.run.saver import Saver
from tandem.system.interrupts import deferred, raise_if_received
from tandem.trainer.learner import Learner
from tandem.types import Batch, Metrics, TrainerState


@dataclass
class Run:
    """Keeps the run folder and the callbacks up to date with the loop."""

    state: TrainerState
    learner: Learner
    rollouts: Pipeline
    folder: RunFolder
    saver: Saver
    evaluator: Evaluator
    callback: Callback

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surround the whole loop, with the evaluation before the first step and the checkpoint after the last."""
        self.callback.on_start(self.state)
        self._between_steps()
        yield
        self.rollouts.publish()  # a server that outlives the run keeps the final weights
        self.saver.save()  # an evaluation may have asked to stop
        self.callback.on_end(self.state)

    @contextmanager
    def step(self) -> Iterator["Step"]:
        """Surround one step. A signal that comes while its weights are changing waits until the step is recorded."""
        with ExitStack() as deferrals:
            step = Step(self, deferrals)
            yield step
            step.record()
        self.learner.free_gradients()
        self._between_steps()

    def evaluate(self) -> Metrics:
        """Evaluate the present weights now, and record the result."""
        self.rollouts.publish()
        groups, metrics = self.evaluator.evaluate(self.state)
        line = {"step": self.state.step, **metrics}
        if self.evaluator.sets_learning_rate:
            line["global_step"] = self.state.global_step
        with deferred():
            self.folder.append({"kind": "eval", **line}, groups)
            self.callback.on_eval(self.state, line, groups)
        return metrics

    def _between_steps(self) -> None:
        raise_if_received()
        self.saver.save_if_due()
        if self.evaluator.is_due(self.state):
            self.evaluate()


class Step:
    """Records one step: each of its updates, and then the whole."""

    def __init__(self, run: Run, deferrals: ExitStack) -> None:
        self._run = run
        self._deferrals = deferrals
        self._updates: list[Metrics] = []
        self._tokens_before = run.learner.count_tokens_processed()

    def before_weights_change(self) -> None:
        """Hold back signals and forbid checkpoints, because the weights will be ahead of the records."""
        self._run.rollouts.before_update()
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

    def record(self) -> None:
        """Write the step's metrics and samples. From then on a checkpoint is safe again."""
        run = self._run
        state = run.state
        batch, timings = run.rollouts.finish_step()
        state.step += 1
        progress = {
            "epoch": state.epoch,
            "num_tokens": state.num_input_tokens_seen,
            "tokens_processed": run.learner.count_tokens_processed() - self._tokens_before,
        }
        line = {"step": state.step, **batch.metrics, **average(self._updates), **progress, **timings}
        for_replay: Metrics = {"updates": len(self._updates), "position": batch.position}
        for_replay["weights_checksum"] = run.learner.weights_checksum()
        run.folder.append({"kind": "step", **line, **for_replay}, batch.groups, run.learner.tokenizer)
        run.saver.finish_step(len(self._updates))
        run.callback.on_step(state, line, batch.groups)
