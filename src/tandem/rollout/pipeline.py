"""Keeps scored batches coming, on a schedule that does not depend on timing.

Once the weights of step k are published, they sample every batch up to step k + 1 + max_lag that does not exist yet.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from tandem.data import PromptStream
from tandem.run.job import Job
from tandem.system.interrupts import deferred
from tandem.types import Batch, Metrics, ServersLost, TrainerState, select

PARTING_SECONDS = 10


class Pipeline:
    def __init__(self, job: Job) -> None:
        self.job, self.depth = job, job.config.rollout.max_lag + 1
        self.ready: deque[Batch] = deque()  # from the present step's on
        self.position = 0  # prompts that finished steps have taken
        self._stream = PromptStream(job.train_prompts, job.config.data.shuffle, job.config.run.seed)
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._closed = False
        self._seconds: dict[str, float] = defaultdict(float)
        self._published: Metrics = {}

    @property
    def publish_seconds(self) -> float:
        return self._seconds["publish"]

    def publish(self) -> None:
        """Give the generator the present weights. The time counts towards the step that follows."""
        with deferred(), self._timed("publish"):
            self._published = self.job.generator.publish(self.job.state.step)
        self._sampling_state = replace(self.job.state)

    def next(self) -> Batch:
        """The present step's batch. Later ones are sampled during its update, where the generator can."""
        overlaps = self.job.generator.overlaps and self.depth > 1
        with self._timed("trainer_idle"):
            self._fill(1 if overlaps else self.depth)
        self._annotate(self.ready[0])
        self._updates_before = self.job.state.global_step
        if overlaps:
            self._thread = threading.Thread(target=self._fill_ahead, name="sampling", daemon=True)
            self._thread.start()
        else:
            self.job.generator.sleep()
        return self.ready[0]

    def _fill(self, count: int) -> None:
        try:
            self._sample_until(count, self._sampling_state)
        except ServersLost:
            self.publish()  # which restarts those that Tandem started
            self._sample_until(count, self._sampling_state)

    def before_change(self) -> None:
        """A server can be restarted only while the trainer has its weights, so the first update waits for it.

        That would cost a step of several updates most of its overlap, so there it relies on other servers, if any.
        """
        if self.job.config.algorithm.updates_per_step == 1 or self._published.get("servers", 1) == 1:
            self._wait()

    def _wait(self) -> None:
        """Until the generator has finished with its weights."""
        if self._thread is None:
            return
        with self._timed("waiting"), self._timed("trainer_idle"):
            self._thread.join()
            self._thread, failure, self._failure = None, self._failure, None
            if isinstance(failure, ServersLost) and self.job.state.global_step == self._updates_before:
                self.publish()
                self._fill(self.depth)
            elif failure is not None:
                raise failure

    @contextmanager
    def updating(self) -> Iterator[None]:
        with self._timed("update"):
            yield
            self._wait()

    def finish_step(self, started: float) -> Metrics:
        """Drop the batch that was trained on, and say where the step's time went."""
        self.position = self.ready.popleft().position
        seconds, self._seconds = self._seconds, defaultdict(float)
        whole = time.perf_counter() - started
        return self._published | {
            "time/update": seconds["update"] - seconds["waiting"],
            "time/publish": seconds["publish"],
            "time/trainer_idle": seconds["trainer_idle"],
            "time/generator_idle": max(0.0, whole - seconds["generate"] - seconds["publish"]),
            "step_time": whole,
        }

    def close(self) -> None:
        """After the generator's own `close`, which ends any request that is still under way."""
        self._closed = True
        if self._thread is not None:
            self._thread.join(PARTING_SECONDS)

    def _fill_ahead(self) -> None:
        try:
            if (device := self.job.learner.policy.device).type == "cuda":
                torch.cuda.set_device(device)  # each thread has its own, and Triton launches on that one
            self._sample_until(self.depth, self._sampling_state, annotate=self.job.learner.annotates_during_updates)
        except BaseException as failure:
            self._failure = failure

    def _sample_until(self, count: int, state: TrainerState, annotate: bool = True) -> None:
        while len(self.ready) < count and not self._closed:
            self._stream.position = self.ready[-1].position if self.ready else self.position
            batch = self.job.sampler.batch(self._stream, state, step=state.step + 1 + len(self.ready))
            self._seconds["generate"] += batch.metrics["time/generate"]
            if annotate:
                self._annotate(batch)
            self.ready.append(batch)

    def _annotate(self, batch: Batch) -> None:
        if self.job.config.algorithm.beta and "time/reference" not in batch.metrics:
            started = time.perf_counter()
            if counted := select(batch.groups, lambda sample: any(sample.loss_mask)):
                self.job.learner.annotate(counted)
            batch.metrics["time/reference"] = time.perf_counter() - started

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - started
