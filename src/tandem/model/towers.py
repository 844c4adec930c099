"""Tells the text model inside a multimodal one from its towers: the encoders and projectors of images and sound."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from tandem.model.loaded import loaded

PEFT_PREFIX = "base_model.model."


def towers_of(model: Any) -> dict[str, nn.Module]:
    """Find the modules that text never passes through, by their paths. A text-only model has none."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    text = {model.get_decoder(), model.get_output_embeddings()}

    def outside(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in () if module in text else module.named_children():
            if text.isdisjoint(child.modules()):
                yield prefix + name, child
            else:
                yield from outside(child, f"{prefix}{name}.")

    return {} if model.config.get_text_config() is model.config else dict(outside(model, ""))


def frozen_towers(model: Any, train_vision: bool) -> dict[str, nn.Module]:
    """Find the towers that are not trained: all of them, or under `train_vision` those for sound."""
    return {path: tower for path, tower in towers_of(model).items() if "audio" in path or not train_vision}


def pause_towers(model: Any, train_vision: bool) -> None:
    """Freeze the towers that a run does not train, until `resume_towers`. Weight decay would shrink them meanwhile."""
    towers = {} if hasattr(model, "get_base_model") else frozen_towers(model, train_vision)  # peft has frozen them
    for path, tower in towers.items():
        loaded(model).paused += [name for name, weight in tower.named_parameters(path) if weight.requires_grad]
        tower.requires_grad_(False)


def resume_towers(model: Any) -> None:
    """Leave a script's model as the script had it, once a run is over. One that is divided over ranks stays frozen."""
    record = loaded(model)
    while record.paused and not record.sharded:
        model.get_parameter(record.paused.pop()).requires_grad_(True)


def tower_prefixes(model: Any, train_vision: bool = False) -> tuple[str, ...]:
    """Return how the names of the frozen towers' weights begin, with and without peft's wrapper."""
    return tuple(f"{prefix}{path}." for path in frozen_towers(model, train_vision) for prefix in ("", PEFT_PREFIX))


def vision_prefixes(model: Any) -> tuple[str, ...]:
    """The same for the vision tower and its projector."""
    return tuple(set(tower_prefixes(model)) - set(tower_prefixes(model, train_vision=True)))


def tower_pattern(model: Any, train_vision: bool = False) -> str | None:
    """Return a regular expression for the paths in the frozen towers, as peft's `exclude_modules` takes it."""
    paths = "|".join(map(re.escape, frozen_towers(model, train_vision)))
    return rf"({paths})(\..*)?" if paths else None


def from_text_only(model: Any, name: str) -> str:
    """Translate a weight's name in the text-only class of a multimodal model into its name in this model.

    Any other name comes back as it is.
    """
    prefix = PEFT_PREFIX if name.startswith(PEFT_PREFIX) else ""
    first, _, rest = name.removeprefix(prefix).partition(".")
    plain = model.get_base_model() if hasattr(model, "get_base_model") else model
    part = {"model": plain.get_decoder(), "lm_head": plain.get_output_embeddings()}.get(first)
    if plain.config.get_text_config() is plain.config or not part or not hasattr(part, rest.partition(".")[0]):
        return name
    path = next(path for path, module in plain.named_modules() if module is part)
    return f"{prefix}{path}.{rest}"
