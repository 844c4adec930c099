"""The training loop: sample, score, update, record."""

from tandem.rollout.pipeline import Pipeline
from tandem.run.recorder import Recorder
from tandem.trainer.learner import Learner
from tandem.types import TrainerState


def train(state: TrainerState, rollouts: Pipeline, learner: Learner, run: Recorder) -> None:
    """Train until the run is finished."""
    run.start()
    while True:
        run.checkpoint_if_due()
        rollouts.publish()  # from here on, the generator samples from the present weights
        run.evaluate_if_due()
        if state.finished:
            break
        with run.step() as step:
            batch = rollouts.next()  # a group of samples for each prompt, with their rewards and advantages
            for update in learner.updates(batch.groups, version=state.step):
                gradient_metrics = learner.backward(update)
                rollouts.before_update()
                step.begin_changing_weights()  # no signal and no checkpoint until the step is recorded
                step.record_update(batch, gradient_metrics | learner.optimizer_step())
                if state.finished:
                    break
            step.record(batch, rollouts.finish_step())
        learner.free_gradients()
    run.end()
