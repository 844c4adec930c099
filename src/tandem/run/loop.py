"""The training loop: sample, score, update."""

from tandem.rollout.pipeline import Pipeline
from tandem.run.steps import Run
from tandem.trainer.learner import Learner
from tandem.types import TrainerState


def train(state: TrainerState, run: Run, rollouts: Pipeline, learner: Learner) -> None:
    """Train until the run is finished."""
    while not state.finished:
        with run.step() as step:  # signals, records, checkpoints and evaluation
            rollouts.publish()  # from here on, the generator samples from the present weights
            batch = rollouts.next()  # a group of episodes for each prompt, with rewards and advantages
            for update in learner.updates(batch.groups, version=state.step):
                metrics = learner.backward(update)
                step.before_weights_change()
                step.record_update(batch, metrics | learner.optimizer_step())
                if state.finished:
                    break
