"""TRL's batch arithmetic, which counts completions and optimizer updates where Tandem counts prompts and steps."""

import math
from dataclasses import dataclass

from tandem.config.schema import EVALUATED_SCHEDULES
from tandem.errors import InputError
from tandem.launch.launcher import world_size
from tandem.trl.options import Options

COUNTS = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_generations", "num_iterations")
OPTIONAL_COUNTS = ("steps_per_generation", "generation_batch_size", "num_generations_eval")


@dataclass(frozen=True)
class Batching:
    """What one of Tandem's steps holds, under TRL's options."""

    completions: int
    prompts: int
    updates_per_pass: int
    updates: int

    def updates_per_epoch(self, rows: int) -> int:
        """Count the updates in one pass over the data. TRL counts whole batches only, and with none would not train."""
        return max(1, rows // self.prompts) * self.updates


def batching(args: Options) -> Batching:
    """Work out a step from TRL's batch sizes. Raises InputError where they do not fit together."""
    for name in (*COUNTS, *OPTIONAL_COUNTS):
        value = getattr(args, name)
        if not (type(value) is int and value > 0) and (value is not None or name in COUNTS):
            raise InputError(f"{name}: should be a whole number above 0, not {value!r}.")
    micro_batch = args.per_device_train_batch_size * world_size()
    per_update = micro_batch * args.gradient_accumulation_steps
    by_steps = args.steps_per_generation and micro_batch * args.steps_per_generation
    completions = args.generation_batch_size or by_steps or per_update
    if by_steps not in (None, completions):
        raise InputError("generation_batch_size and steps_per_generation disagree. Set only one of them.")
    if completions % per_update:
        raise InputError(
            f"steps_per_generation, generation_batch_size: a batch of {completions} completions is not a whole number "
            f"of updates of {per_update} (per_device_train_batch_size x processes x gradient_accumulation_steps). "
            "Make it a multiple, or leave both options unset."
        )
    if completions % args.num_generations:
        raise InputError(
            f"num_generations: {args.num_generations} does not divide the batch of {completions} completions. "
            "Change it, per_device_train_batch_size or gradient_accumulation_steps."
        )
    per_pass = completions // per_update
    return Batching(completions, completions // args.num_generations, per_pass, per_pass * args.num_iterations)


def total_updates(args: Options, rows: int) -> int:
    """Count the optimizer updates of the whole run, on so many rows of data."""
    if args.max_steps >= 0:
        return args.max_steps
    return math.ceil(args.num_train_epochs * batching(args).updates_per_epoch(rows))


def warmup_updates(args: Options, total: int) -> int:
    """Count the updates of warm-up, which may be given as a fraction of the `total`."""
    if args.lr_scheduler_type in ("constant", *EVALUATED_SCHEDULES):  # in transformers, these never warm up
        return 0
    if args.warmup_steps >= 1:
        return int(args.warmup_steps)
    return math.ceil(total * (args.warmup_steps or args.warmup_ratio or 0))
