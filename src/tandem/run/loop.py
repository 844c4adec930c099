"""The training loop: sample, score, update, publish."""

import time
from contextlib import ExitStack

from tandem.errors import if_out_of_memory
from tandem.monitor.callback import Callback
from tandem.rollout.metrics import average
from tandem.rollout.pipeline import Pipeline
from tandem.run.evaluation import Evaluator
from tandem.run.job import Job
from tandem.run.saver import Saver
from tandem.system.interrupts import deferred, raise_if_received
from tandem.types import Metrics

LESS_MEMORY = "Lower trainer.micro_batch_tokens, or see trainer.activation_checkpointing and trainer.parallel.shard."


def train(job: Job, pipeline: Pipeline, evaluator: Evaluator, saver: Saver, callback: Callback) -> None:
    state = job.state
    callback.on_start(state)
    while True:
        raise_if_received()
        if state.finished or state.step % job.config.run.checkpoint_every == 0:
            saver.save()
        pipeline.publish()
        evaluator.evaluate_if_due()
        if state.finished:
            break
        with ExitStack() as step:
            _take_step(job, pipeline, saver, callback, step)
    saver.save()  # an evaluation may have ended the run
    callback.on_end(state)


def _take_step(job: Job, pipeline: Pipeline, saver: Saver, callback: Callback, step: ExitStack) -> None:
    state, learner = job.state, job.learner
    started, tokens_before = time.perf_counter() - pipeline.publish_seconds, learner.tokens_processed

    def before_change() -> None:
        pipeline.before_change()
        step.enter_context(deferred())
        saver.mid_step = True

    batch, updates = pipeline.next(), list[Metrics]()
    with if_out_of_memory("training", LESS_MEMORY), pipeline.updating():
        for update in learner.train_on(batch.groups, state.step, before_change):
            if not updates:
                state.epoch, state.num_input_tokens_seen = batch.epoch, state.num_input_tokens_seen + batch.tokens
            state.global_step += 1
            updates.append(update)
            callback.on_update(state, batch.metrics | update)
            if state.finished:
                break
    timings = pipeline.finish_step(started)
    state.step += 1

    progress = {
        "epoch": state.epoch,
        "num_tokens": state.num_input_tokens_seen,
        "tokens_processed": learner.tokens_processed - tokens_before,
    }
    metrics = {"step": state.step, **batch.metrics, **average(updates), **progress, **timings}
    callback.on_step(state, metrics, batch.groups)
