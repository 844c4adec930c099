"""Which parallel layouts a model allows, and the valid one nearest to one that it does not."""

import functools
import json
import math
from pathlib import Path

from tandem.config.adapters import lineage
from tandem.config.locations import check_model
from tandem.config.model import ModelConfig
from tandem.config.schema import Config
from tandem.config.trainer import TrainerLayout
from tandem.errors import InputError
from tandem.model.sharding.limits import TensorLimits, check_offload


def check_trainer(config: Config, most: float) -> None:
    """Refuse a trainer layout that the model cannot take. A suggested one has at `most` so many processes."""
    check_offload(config.trainer)
    layout = config.trainer.parallel
    if layout.tensor > 1 and (obstacle := (limits := tensor_limits(config.model)).obstacle(layout.tensor)):
        resized = layout.processes // layout.tensor * limits.nearest(layout.tensor)
        raise InputError(f"trainer.parallel.tensor: {obstacle}. {suggest(config, int(min(resized, most)))}")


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


def suggest(config: Config, processes: int) -> str:
    """Name, in a sentence, a valid layout of so many processes that keeps what it can of the config's."""
    wanted = config.trainer.parallel
    degrees = tensor_limits(config.model).degrees(processes) if wanted.tensor > 1 else [1]
    dividing = [degree for degree in degrees if processes % degree == 0]
    tensor = min(dividing, key=lambda degree: abs(math.log(degree / wanted.tensor)))
    sequence = math.gcd(wanted.sequence, processes // tensor)
    data = processes // tensor // sequence
    shard = math.gcd(wanted.shard, data) if wanted.replicas > 1 else data
    best = TrainerLayout(replicas=data // shard, shard=shard, tensor=tensor, sequence=sequence)
    changed = [f"{name} = {degree}" for name, degree in best if degree > 1 or getattr(wanted, name) > 1]
    return f"The nearest valid layout is {', '.join(changed)}."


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


@functools.cache
def _from_hub(name: str, revision: str) -> Path:
    import huggingface_hub as hub

    check_model("model.name", name, revision)
    cached = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached if isinstance(cached, str) else hub.hf_hub_download(name, "config.json", revision=revision))
