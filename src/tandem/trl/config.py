"""`GRPOConfig`: TRL's options, checked as soon as they are given."""

import inspect
import json
import logging
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from tandem.errors import InputError, did_you_mean
from tandem.launch.launcher import world_size
from tandem.trl.accelerator import Accelerator, NoSuchMember
from tandem.trl.batches import batching
from tandem.trl.options import Options
from tandem.trl.translate import native_config

logger = logging.getLogger(__name__)

BATCH = ("generation_batch_size", "steps_per_generation")
UPDATE = ("per_device_train_batch_size", "gradient_accumulation_steps")
OF_ACCELERATE = ("deepspeed_plugin", "fsdp_plugin_args", "hf_deepspeed_config", "mixed_precision")


@dataclass(repr=False)
class GRPOConfig(Options):
    """Configures a `GRPOTrainer`, as TRL's class of the same name does. docs/trl.md says what each option becomes."""

    _batch_is_one_update = False

    if TYPE_CHECKING:  # the inherited options that are filled in below
        output_dir: str | None = None
        eval_steps: float | None = None
        metric_for_best_model: str | None = None
        greater_is_better: bool | None = None
        per_device_train_batch_size: int = 8

    def __new__(cls, *_: Any, **options: Any) -> Self:
        known = inspect.signature(cls.__init__).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())  # in a subclass
        for name in options:
            if name not in known and not takes_any:
                raise InputError(f"{name}: GRPOConfig has no such option.{did_you_mean(name, known)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        """Check the options. The inherited method is not called, because it would start accelerate."""
        self.output_dir = self.output_dir or "trainer_output"
        if self.eval_strategy == "steps":
            self.eval_steps = self.eval_steps or self.logging_steps
        for name, value in list(vars(self).items()):
            if name.endswith(("_kwargs", "_config", "deepspeed")) and isinstance(value, str) and value.startswith("{"):
                setattr(self, name, _from_json(name, value))  # as a command line gives it
            elif isinstance(value, np.number):
                setattr(self, name, value.item())
        asked = [self.report_to] if isinstance(self.report_to, str) else self.report_to or ()
        self.report_to = [name for name in asked if name != "none"]
        if self.load_best_model_at_end and not self.metric_for_best_model:
            logger.warning("load_best_model_at_end: the best model is the one with the highest eval_reward.")
            self.metric_for_best_model = "reward"
        self._fit_one_group()
        if self.metric_for_best_model and self.greater_is_better is None:
            self.greater_is_better = True
        self._batch_is_one_update = not (self.generation_batch_size or self.steps_per_generation)
        self._record_batch(batching(self).completions)
        native_config(self, "any-model")  # so that a mistake is reported at the line that makes it

    def to_dict(self) -> dict[str, Any]:
        """Return the options for callbacks that record them, and so without the hub token."""
        values = {option.name: getattr(self, option.name) for option in fields(self)} | {"hub_token": None}
        return dict(json.loads(json.dumps(values, default=str)))

    @cached_property
    def distributed_state(self) -> Accelerator:
        """The process's place. `world_size`, `process_index` and the like are read from it."""
        return Accelerator()

    @property
    def device(self) -> torch.device:
        """This process's device."""
        return self.distributed_state.device

    @property
    def n_gpu(self) -> int:
        """The GPUs that this process trains on."""
        return int(torch.cuda.is_available())

    def main_process_first(self, local: bool = True, desc: str = "") -> AbstractContextManager[None]:
        """Run a block on the main process, and then on the others."""
        return self.distributed_state.main_process_first()

    def __getattr__(self, name: str) -> Any:
        if name in OF_ACCELERATE:
            raise NoSuchMember(f"args.{name}: is not supported, because Tandem does not train through accelerate.")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an option. Unless the script has sized the generation batch itself, that follows the update's size."""
        if name in BATCH and self._batch_is_one_update:
            self._batch_is_one_update = False
            self.__dict__.update(dict.fromkeys(BATCH))
        super().__setattr__(name, value)
        if name in UPDATE and self._batch_is_one_update:
            self._record_batch(self.per_device_train_batch_size * world_size() * self.gradient_accumulation_steps)

    def _record_batch(self, completions: int) -> None:
        steps = completions // (self.per_device_train_batch_size * world_size())
        self.__dict__.update(generation_batch_size=completions, steps_per_generation=steps)

    def _fit_one_group(self) -> None:
        """Raise a batch size of 1 to a whole group, which is what it means in Unsloth's notebooks."""
        steps = self.gradient_accumulation_steps
        group = self.num_generations
        if self.per_device_train_batch_size != 1 or self.generation_batch_size or self.steps_per_generation:
            return
        if type(steps) is type(group) is int and group > 0 and steps * world_size() % group:
            logger.warning(f"per_device_train_batch_size: is raised to num_generations, {group}.")
            self.per_device_train_batch_size = group


def _from_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{name}: should be a dict or JSON: {error}.") from None
