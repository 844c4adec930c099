"""Which parallel layouts a model allows, and the valid one nearest to one that it does not."""

import functools
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from tandem.config.adapters import lineage
from tandem.config.locations import check_model
from tandem.config.model import ModelConfig
from tandem.config.schema import Config
from tandem.config.trainer import TrainerLayout
from tandem.errors import InputError
from tandem.model.sharding.limits import TensorLimits, check_offload


def check_trainer(config: Config, totals: Iterable[int]) -> None:
    """Refuse a trainer layout that the model cannot take.

    `totals` are the numbers of processes that a suggested layout may have.
    """
    check_offload(config.trainer)
    tensor = config.trainer.parallel.tensor
    if tensor > 1 and (obstacle := tensor_limits(config.model).obstacle(tensor)):
        raise InputError(f"trainer.parallel.tensor: {obstacle}. {suggest(config, totals)}")


def check_generator(config: Config, most: int | None = None) -> None:
    """Refuse a generator layout that the model cannot take. `most` is the number of GPUs that one server can have."""
    tensor = config.generator.parallel.tensor
    if tensor == 1:
        return
    limits = tensor_limits(config.model)
    obstacle = limits.obstacle(tensor, kv_heads_repeat=config.generator.spec.repeats_kv_heads)
    if most and tensor > most:
        obstacle = f"{tensor} is more than the {count(most, 'GPU')} that the generator can have"
    if obstacle:
        best = limits.nearest(tensor, most)
        raise InputError(f"generator.parallel.tensor: {obstacle}. The nearest valid layout is tensor = {best}.")


def suggest(config: Config, totals: Iterable[int]) -> str:
    """Name, in a sentence, the valid layout nearest to the config's, among those with one of these process counts."""
    wanted = config.trainer.parallel
    totals = list(totals)
    degrees = tensor_limits(config.model).degrees(max(totals)) if wanted.tensor > 1 else [1]

    def distance(layout: TrainerLayout) -> tuple[float, int, int]:
        moves = sum(abs(math.log(new / old)) for (_, new), (_, old) in zip(layout, wanted, strict=True))
        resizing = 1.5 * abs(math.log(layout.processes / wanted.processes))
        return round(moves + resizing, 9), -layout.shard, -layout.tensor  # of equals, the one that saves memory

    best = min((layout for total in totals for layout in layouts_of(total, degrees)), key=distance)
    changed = [f"{name} = {degree}" for name, degree in best if degree > 1 or getattr(wanted, name) > 1]
    return f"The nearest valid layout is {', '.join(changed)}."


def layouts_of(processes: int, degrees: Iterable[int]) -> Iterator[TrainerLayout]:
    """Yield every layout of so many processes that has one of these tensor degrees."""
    for tensor in (degree for degree in degrees if processes % degree == 0):
        for sequence in _divisors(processes // tensor):
            data = processes // tensor // sequence
            for shard in _divisors(data):
                yield TrainerLayout(replicas=data // shard, shard=shard, tensor=tensor, sequence=sequence)


def tensor_limits(model: ModelConfig) -> TensorLimits:
    """Read the model's head counts from its config.json, without importing transformers."""
    if not Path(model.name, "config.json").is_file():
        check_model("model.name", model.name, model.revision)  # this finds out whether it is an adapter
    model = lineage(model)[-1]
    folder = Path(model.name)
    file = folder / "config.json" if (folder / "config.json").is_file() else _from_hub(model.name, model.revision)
    try:
        values = json.loads(file.read_bytes())
        return TensorLimits(model.name, dict(values.get("text_config") or values))
    except (OSError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"model.name: cannot read {file}: {error}") from None


def describe(layout: TrainerLayout) -> str:
    """Write a layout for a message, as in "shard = 2 x tensor = 4"."""
    return " x ".join(f"{name} = {degree}" for name, degree in layout if degree > 1) or "one process"


def count(number: int, noun: str) -> str:
    """Write a number with its noun, as in "1 GPU" or "2 processes"."""
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


@functools.cache
def _from_hub(name: str, revision: str) -> Path:
    import huggingface_hub as hub

    check_model("model.name", name, revision)
    cached = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached if isinstance(cached, str) else hub.hf_hub_download(name, "config.json", revision=revision))
