"""The learning rate of each update."""

import math
from typing import Any

import torch
import transformers

from tandem.config.schema import OptimizerConfig
from tandem.errors import InputError


class Schedule:
    """Gives the learning rate of each update, as the schedule of the same name in `transformers` does."""

    def __init__(self, config: OptimizerConfig, total_updates: int) -> None:
        """Raises InputError if the schedule cannot work with its arguments."""
        self.config = config
        self.total_updates = total_updates
        self._scheduler: Any = None
        if config.schedule_args or config.schedule not in ("constant", "linear", "cosine"):
            try:
                self._try_out()
            except (ArithmeticError, TypeError, ValueError) as error:
                given = ", ".join(config.schedule_args) or "no keywords"
                raise InputError(
                    f"optimizer.schedule_args: {config.schedule} cannot run with {given}: {error}"
                ) from None
            self._scheduler = self._new_scheduler()

    def rate(self, done: int) -> float:
        """Return the rate for the update that follows `done` others."""
        config = self.config
        if self._scheduler is not None:
            if config.follows_evaluations:
                return float(self._scheduler.optimizer.param_groups[0]["lr"])
            return config.lr * self._scheduler.lr_lambdas[0](done)
        # These three round differently in `transformers`, and a stored run must go on with the bits that it had.
        if done < config.warmup_steps:
            return config.lr * done / config.warmup_steps
        progress = (done - config.warmup_steps) / max(1, self.total_updates - config.warmup_steps)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return config.lr * factors[config.schedule]

    def observe(self, score: float) -> None:
        """Pass an evaluation's score to a schedule that follows evaluations."""
        self._scheduler.step(score)

    def _new_scheduler(self) -> Any:
        config = self.config
        arguments = ({"mode": "max"} if config.follows_evaluations else {}) | config.schedule_args
        stand_in = torch.optim.SGD([torch.zeros(1)], lr=config.lr)
        return transformers.get_scheduler(config.schedule, stand_in, config.warmup_steps, self.total_updates, arguments)

    def _try_out(self) -> None:
        """Try the schedule at a few updates now, because most of its arguments are first used late in a run."""
        self._scheduler = self._new_scheduler()
        last = self.total_updates - 1
        for done in (0, min(self.config.warmup_steps, last), last // 2, last):
            if self.config.follows_evaluations:
                self.observe(0.0)
            if not 0 <= self.rate(done) < math.inf:
                raise ValueError(f"update {done + 1} would have a rate of {self.rate(done):g}")
