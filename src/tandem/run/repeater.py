"""A trainer that takes a run's steps again, one after another."""

from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

from tandem.algorithm.advantages import assign_loss_masks
from tandem.algorithm.updates import Update
from tandem.config.adapters import ADAPTER_CONFIG
from tandem.config.files import load_config
from tandem.config.schema import Config
from tandem.errors import InputError, TandemError
from tandem.model import loading
from tandem.model.base import with_adapters
from tandem.model.quantization import quantize
from tandem.model.sharding.lazy import load_lazily
from tandem.monitor.reading import IMAGES
from tandem.rollout.metrics import average
from tandem.rollout.token_scorers import TokenScorer
from tandem.run.plateau import ScheduleFeed
from tandem.run.stored_run import StoredRun
from tandem.system import status
from tandem.trainer.learner import Learner
from tandem.trainer.restored import tokenizer_of_run
from tandem.types import Group, Metrics, TrainerState, flatten, select, trees_of

CHECKED = ("loss", "grad_norm", "learning_rate", "weights_checksum")


class Repeater:
    """Makes the updates of stored steps, and compares each step with its line in the log."""

    def __init__(self, run: StoredRun, config: Config, max_steps: int) -> None:
        """`config` and `max_steps` are those under which the run took these steps."""
        if config.has_token_advantages:  # they are stored, so neither the teacher nor the user's function is needed
            by_turn = {"algorithm.advantage": "turn", "algorithm.multi_objective_aggregation": "sum_then_normalize"}
            config = load_config(
                config, {"teacher": None, "rollout.group_size": max(2, config.rollout.group_size), **by_turn}
            )
        self.run = run
        self.config = config
        self.state = TrainerState(max_steps=max_steps)
        tokenizer = tokenizer_of_run(config.model, run.settings)
        self.learner = Learner(config, tokenizer, self._model_of_a_script(), images=(run.path / IMAGES).is_dir())
        self.learner.begin_training(max_steps)
        self._schedule = ScheduleFeed(self.learner, config.optimizer.schedule_metric, self.state, [])
        follows = config.optimizer.follows_evaluations
        self._evaluations = deque(line for line in run.log if follows and line.get("global_step"))

    def go_on_from(self, tensors: Path | None, step: int, updates: int) -> None:
        """Load the state after a step. Without `tensors`, it is the start."""
        self.state.step, self.state.global_step = step, updates
        if tensors:
            self.learner.load_state(tensors, updates)

    def repeat(self, groups: list[Group], *, measure_groups: bool = False) -> list[float]:
        """Take the next step with these groups. Raises TandemError unless it has the very bits that the log has.

        With `measure_groups`, it returns the norm of each group's own gradient, in the update where that is largest.
        """
        state, learner = self.state, self.learner
        logged = self.run.steps[state.step + 1]
        norms = [0.0] * len(groups)
        lines = []
        with status.doing(f"repeating step {state.step + 1}"):
            assign_loss_masks(groups, self.config.algorithm)
            if self.config.algorithm.beta:
                TokenScorer(learner, "reference").score(groups, self.config.rollout.temperature)
            for update in learner.updates(groups, version=state.step)[: logged.get("updates")]:
                if measure_groups:
                    norms = [max(norm, self._norm_of(each, update)) for norm, each in zip(norms, groups, strict=True)]
                while self._evaluations and self._evaluations[0]["global_step"] <= state.global_step:
                    self._schedule.on_eval(state, self._evaluations.popleft(), [])
                lines.append(learner.backward(update) | learner.optimizer_step())
                state.global_step += 1
        state.step += 1
        self._compare(average(lines) | {"weights_checksum": learner.weights_checksum()}, logged)
        return norms

    def _norm_of(self, group: Group, update: Update) -> float:
        own = select(update.trees, set(flatten(trees_of([group]))).__contains__)
        return self.learner.backward(replace(update, trees=own))["grad_norm"] if own else 0.0

    def _compare(self, found: Metrics, logged: Metrics) -> None:
        for name in CHECKED:
            if name in logged and found[name] != logged[name]:
                raise TandemError(
                    f"Step {logged['step']} does not repeat: its {name} is {found[name]}, and the log has "
                    f"{logged[name]}. Either a file of the run was altered, or the run had another kind of processor, "
                    "kernels that are not exact, or a model that a script changed. Use a machine like the run's, or "
                    f"a step that has a checkpoint: {', '.join(map(str, self.run.checkpoints)) or 'none has'}."
                )

    def _model_of_a_script(self) -> Any:
        """Build the model with the adapters and the processor that a script gave it. None if the config has all."""
        settings = self.run.settings
        is_alone = self.config.trainer.parallel.processes == 1
        has_adapters = not self.config.lora and settings and (settings / ADAPTER_CONFIG).exists()
        if not has_adapters and not (is_alone and settings and (self.run.path / IMAGES).is_dir()):
            return None
        if not is_alone:
            raise InputError("--step: a script's adapters on several ranks cannot be repeated. Choose a checkpoint.")
        device = loading.training_device()
        model = quantize(load_lazily(self.config.model), self.config.model, device)
        loading.take_saved_processor(model, settings)
        if not has_adapters:
            return model
        import peft  # slow to import

        adapters = peft.LoraConfig.from_pretrained(str(settings), inference_mode=False)
        return with_adapters(model, adapters, self.config.run.seed, device)
