"""Keeps scored batches coming, on a schedule that does not depend on timing.

Once the weights of step k are published, they sample every batch up to step k + 1 + max_lag that does not exist yet.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from tandem.algorithm.advantages import Advantages, assign_loss_masks
from tandem.data import PromptStream
from tandem.rollout.metrics import describe_teacher
from tandem.rollout.sampler import Sampler
from tandem.rollout.token_scorers import TokenScorer
from tandem.system.interrupts import deferred
from tandem.trainer.learner import Learner
from tandem.types import Batch, Metrics, ServersLost, TrainerState, samples_of

PARTING_SECONDS = 10


class Pipeline:
    """Gives the loop each step's batch. With a lag and servers, later batches are sampled during the update."""

    def __init__(
        self,
        sampler: Sampler,
        learner: Learner,
        scorers: Sequence[TokenScorer],
        advantages: Advantages,
        stream: PromptStream,
        state: TrainerState,
        ready: Iterable[Batch] = (),
    ) -> None:
        """A resumed run passes its stream at the saved position, and the batches that it had sampled ahead."""
        self.sampler = sampler
        self.generator = sampler.generator
        self.learner = learner
        self.algorithm = advantages.config
        self.scorers = scorers
        self.advantages = advantages
        self.state = state
        self.depth = sampler.config.max_lag + 1
        self.ready = deque(ready)  # from the present step's on
        self.position = stream.position  # prompts that finished steps have taken
        self._stream = stream
        self._published_state = replace(state)  # what rewards see, however far the updates are by then
        self._published_metrics: Metrics = {}
        self._is_published = False
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._closed = False
        self._seconds: dict[str, float] = defaultdict(float)
        self._step_started = self._update_started = 0.0

    def publish(self) -> None:
        """Give the generator the present weights, unless it has them. The time counts towards the step that follows."""
        if not self._is_published:
            self._publish()

    def sleep(self) -> None:
        """Have the generator give up the memory that the trainer needs, until the next `publish`."""
        self.generator.sleep()
        self._is_published = False

    def next(self) -> Batch:
        """The present step's batch: sampled, scored, and with its advantages."""
        self._step_started = time.perf_counter() - self._seconds["publish"]
        overlaps = self.generator.overlaps and self.depth > 1
        with self._timed("trainer_idle"):
            self._fill(1 if overlaps else self.depth)
        batch = self.ready[0]
        self._score_tokens(batch, self.scorers)
        if any(sample.turns for sample in samples_of(batch.groups)):  # a fork's first batches come with advantages
            self.advantages.assign(batch.groups)
        batch.metrics |= describe_teacher(batch.groups)
        if overlaps:
            self._thread = threading.Thread(target=self._fill_ahead, name="sampling", daemon=True)
            self._thread.start()
        else:
            self.sleep()
        self._update_started = time.perf_counter()
        return batch

    def before_update(self) -> None:
        """Wait for the sampling that runs ahead, because a lost server can be restarted only with these weights.

        The wait is skipped if the step has several updates and a second server is up.
        """
        if self.algorithm.updates_per_step == 1 or not self.generator.has_spare_server:
            self._wait()
        self._is_published = False

    def finish_step(self) -> tuple[Batch, Metrics]:
        """Hand over the batch that was trained on, and say where the step's time went."""
        self._wait()
        self._is_published = False
        batch = self.ready.popleft()
        self.position = batch.position
        seconds = self._seconds
        self._seconds = defaultdict(float)
        now = time.perf_counter()
        whole = now - self._step_started
        return batch, self._published_metrics | {
            "time/update": now - self._update_started - seconds["waiting"],
            "time/publish": seconds["publish"],
            "time/trainer_idle": seconds["trainer_idle"],
            "time/generator_idle": max(0.0, whole - seconds["generate"] - seconds["publish"]),
            "step_time": whole,
        }

    def close(self) -> None:
        """End the generator, and with it any sampling that is still under way."""
        self._closed = True
        try:
            self.generator.close()
        finally:
            if self._thread is not None:
                self._thread.join(PARTING_SECONDS)

    def _publish(self) -> None:
        with deferred(), self._timed("publish"):
            self._published_metrics = self.generator.publish(self.state.step)
        self._published_state = replace(self.state)
        self._is_published = True

    def _fill(self, count: int) -> None:
        try:
            self._sample_until(count)
        except ServersLost:
            self._publish()  # which restarts those that Tandem started
            self._sample_until(count)

    def _fill_ahead(self) -> None:
        try:
            if (device := self.learner.policy.device).type == "cuda":
                torch.cuda.set_device(device)  # each thread has its own, and Triton launches on that one
            self._sample_until(self.depth, score=self.learner.scores_during_updates)
        except BaseException as failure:
            self._failure = failure

    def _wait(self) -> None:
        if self._thread is None:
            return
        with self._timed("waiting"), self._timed("trainer_idle"):
            self._thread.join()
            failure = self._failure
            self._thread = self._failure = None
            weights_are_unchanged = self.state.global_step == self._published_state.global_step
            if isinstance(failure, ServersLost) and weights_are_unchanged:
                self._publish()
                self._fill(self.depth)
            elif failure is not None:
                raise failure

    def _sample_until(self, count: int, score: bool = True) -> None:
        state = self._published_state
        while len(self.ready) < count and not self._closed:
            self._stream.position = self.ready[-1].position if self.ready else self.position
            before = self.sampler.generating_seconds
            batch = self.sampler.batch(self._stream, state, step=state.step + 1 + len(self.ready))
            self._seconds["generate"] += self.sampler.generating_seconds - before
            if score:
                self._score_tokens(batch, [scorer for scorer in self.scorers if scorer.is_frozen])
            self.ready.append(batch)

    def _score_tokens(self, batch: Batch, scorers: Sequence[TokenScorer]) -> None:
        assign_loss_masks(batch.groups, self.algorithm)
        for scorer in scorers:
            started = time.perf_counter()
            scorer.score(batch.groups, self.sampler.sampling.temperature)
            key = f"time/{scorer.name}"
            batch.metrics[key] = batch.metrics.get(key, 0.0) + time.perf_counter() - started

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - started
