"""The training loop: sample, score, update, publish."""

import time

from tandem.data import PromptStream
from tandem.job import Job
from tandem.model.reference import Reference
from tandem.monitor.callback import Callback
from tandem.monitor.metrics import average
from tandem.trainer.update import Trainer


def train(job: Job, callback: Callback) -> None:
    config, state = job.config, job.state
    stream = PromptStream(job.train_prompts, config.data.shuffle, config.run.seed)
    reference = Reference(job.policy, job.reference_model) if config.algorithm.beta else None
    trainer = Trainer(job.policy, config, state.max_steps)

    def finished() -> bool:
        return state.should_stop or state.global_step == state.max_steps

    def evaluate() -> None:
        if job.eval_prompts:
            groups, metrics = job.sampler.evaluate(job.eval_prompts, state)
            callback.on_eval(state, {"step": state.step, **metrics}, groups)

    callback.on_start(state)
    evaluate()
    while not finished():
        started, tokens_before = time.perf_counter(), job.policy.tokens_processed
        groups, metrics = job.sampler.batch(stream, state, reference)
        state.epoch = stream.epoch
        state.num_input_tokens_seen += sum(len(g.prompt.ids) + len(s.ids) for g in groups for s in g.samples)

        updates = []
        for update in trainer.train_on(groups):
            state.global_step += 1
            updates.append(update)
            callback.on_update(state, metrics | update)
            if finished():
                break
        state.step += 1
        job.generator.publish(state.step)

        progress = {
            "epoch": state.epoch,
            "num_tokens": state.num_input_tokens_seen,
            "tokens_processed": job.policy.tokens_processed - tokens_before,
            "step_time": time.perf_counter() - started,
        }
        callback.on_step(state, {"step": state.step, **metrics, **average(updates), **progress}, groups)
        if finished() or (config.run.eval_every and state.step % config.run.eval_every == 0):
            evaluate()
    callback.on_end(state)
