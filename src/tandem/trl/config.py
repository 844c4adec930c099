"""`GRPOConfig`: TRL's options, checked as soon as they are given."""

from dataclasses import dataclass, fields
from typing import Any, Self

from tandem.errors import InputError, did_you_mean
from tandem.launch.launcher import world_size
from tandem.trl.batches import batching
from tandem.trl.options import Options
from tandem.trl.translate import native_config


@dataclass
class GRPOConfig(Options):
    """Configures a `GRPOTrainer`, as TRL's class of the same name does. docs/trl.md says what each option becomes."""

    def __new__(cls, *_: Any, **options: Any) -> Self:
        known = [option.name for option in fields(cls)]
        for name in options:
            if name not in known:
                raise InputError(f"{name}: GRPOConfig has no such option.{did_you_mean(name, known)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self.output_dir = self.output_dir or "trainer_output"
        if self.eval_strategy == "steps":
            self.eval_steps = self.eval_steps or self.logging_steps
        if self.metric_for_best_model and self.greater_is_better is None:
            self.greater_is_better = True
        self.generation_batch_size = batching(self).completions
        self.steps_per_generation = self.generation_batch_size // (self.per_device_train_batch_size * world_size())
        native_config(self, "any-model")  # so that a mistake is reported at the line that makes it

    def to_dict(self) -> dict[str, Any]:
        """Return the options for callbacks that record them, and so without the hub token."""
        return {option.name: getattr(self, option.name) for option in fields(self)} | {"hub_token": None}
