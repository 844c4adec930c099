"""Which parallel layouts a model allows, and the valid one nearest to one that it does not."""

import functools
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from tandem.config.locations import check_model
from tandem.config.schema import Config, ModelConfig
from tandem.config.trainer import TrainerLayout
from tandem.errors import InputError

DIVIDED = {"num_attention_heads": "heads", "num_key_value_heads": "KV heads"}


def check_trainer(config: Config, totals: Iterable[int]) -> None:
    """`totals` are the numbers of processes that a suggested layout may have."""
    layout = config.trainer.parallel
    if config.trainer.cpu_offload and layout.shard == 1:
        raise InputError("trainer.cpu_offload: it needs trainer.parallel.shard above 1. Set that, or turn it off.")
    if obstacle := _obstacle(config.model, layout.tensor):
        raise InputError(f"trainer.parallel.tensor: {obstacle}. {suggest(config, totals)}")


def check_generator(config: Config, most: int | None = None) -> None:
    """`most` is the number of GPUs that one server can have."""
    tensor = config.generator.parallel.tensor
    obstacle = _obstacle(config.model, tensor, kv_heads_repeat=config.generator.engine != "builtin")
    if most and tensor > most:
        obstacle = f"{tensor} is more than the {count(most, 'GPU')} that the generator can have"
    if obstacle:
        degrees = tensor_degrees(config.model, most or 2 * tensor)
        best = min(degrees, key=lambda degree: abs(math.log(degree / tensor)))
        raise InputError(f"generator.parallel.tensor: {obstacle}. The nearest valid layout is tensor = {best}.")


def suggest(config: Config, totals: Iterable[int]) -> str:
    """A sentence that names the valid layout nearest to the config's, among those with one of these totals."""
    wanted, totals = config.trainer.parallel, list(totals)
    degrees = tensor_degrees(config.model, max(totals)) if wanted.tensor > 1 else [1]

    def distance(layout: TrainerLayout) -> tuple[float, int, int]:
        moves = sum(abs(math.log(new / old)) for (_, new), (_, old) in zip(layout, wanted, strict=True))
        resizing = 1.5 * abs(math.log(layout.processes / wanted.processes))
        return round(moves + resizing, 9), -layout.shard, -layout.tensor  # of equals, the one that saves memory

    best = min((layout for total in totals for layout in layouts_of(total, degrees)), key=distance)
    changed = [f"{name} = {degree}" for name, degree in best if degree > 1 or getattr(wanted, name) > 1]
    return f"The nearest valid layout is {', '.join(changed)}."


def layouts_of(processes: int, degrees: Iterable[int]) -> Iterator[TrainerLayout]:
    """All that have one of these tensor degrees."""
    for tensor in (degree for degree in degrees if processes % degree == 0):
        for sequence in _divisors(processes // tensor):
            data = processes // tensor // sequence
            for shard in _divisors(data):
                yield TrainerLayout(replicas=data // shard, shard=shard, tensor=tensor, sequence=sequence)


def tensor_degrees(model: ModelConfig, most: int) -> list[int]:
    return [degree for degree in range(1, most + 1) if not _obstacle(model, degree)]


def describe(layout: TrainerLayout) -> str:
    return " x ".join(f"{name} = {degree}" for name, degree in layout if degree > 1) or "one process"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _obstacle(model: ModelConfig, tensor: int, *, kv_heads_repeat: bool = False) -> str | None:
    if tensor > 1:
        for key, size in _sizes(model).items():
            if size % tensor and not (kv_heads_repeat and key == "num_key_value_heads" and tensor % size == 0):
                return f"{tensor} does not divide the {size} {DIVIDED[key]} of {model.name}"
    return None


def _sizes(model: ModelConfig) -> dict[str, int]:
    folder = Path(model.name)
    file = folder / "config.json" if (folder / "config.json").is_file() else _from_hub(model.name, model.revision)
    try:
        values = json.loads(file.read_bytes())
        values = values.get("text_config") or values
        return {key: values[key] for key in DIVIDED if isinstance(values.get(key), int)}
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"model.name: cannot read {file}: {error}") from None


@functools.cache
def _from_hub(name: str, revision: str) -> Path:
    import huggingface_hub as hub

    check_model("model.name", name, revision)
    cached = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached if isinstance(cached, str) else hub.hf_hub_download(name, "config.json", revision=revision))
