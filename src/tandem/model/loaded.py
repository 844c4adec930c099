"""The record of how a model was loaded. It stays with the model, also in copies and in a script's hands."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
from torch import Tensor

from tandem.config.model import ModelConfig


@dataclass(frozen=True)
class Source:
    """A model's files on this machine, and the name under which others find them."""

    name: str  # a hub name or an absolute path
    commit: str | None
    folder: Path

    @property
    def config(self) -> ModelConfig:
        """Names the folder, so that reading it asks nothing of the hub."""
        return ModelConfig(name=str(self.folder))


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter as peft saves it."""

    settings: Any
    weights: dict[str, Tensor]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Adapter":
        return self


@dataclass
class LoadedModel:
    """Where a model's weights came from, and what has been done to them besides training."""

    sources: list[Source]  # of the whole model. If a script loaded it, each revision that it may be, likeliest first
    merged: tuple[Adapter, ...] = ()  # the adapters that were then added into it
    quantized_by: str | None = None  # who chose its 4-bit weights: "tandem" or "bitsandbytes"
    processor: Any = None  # its `Processor`
    processor_folder: Path | None = None  # where that one's files are, if not with the whole model
    paused: list[str] = field(default_factory=list)  # the towers' weights that a run has frozen for its own length
    sharded: Any = None  # its `ShardedWeights`, once it is divided over ranks
    # The bases that saves have found for its adapter, each with the time at which its folder had last changed.
    adapter_bases: dict[bool, tuple[Source, int]] = field(default_factory=dict)


def loaded(model: Any) -> LoadedModel:
    """Return the record of a model, with or without peft's wrapper."""
    plain = model.get_base_model() if hasattr(model, "get_base_model") else model
    if "tandem_loaded" not in vars(plain):
        plain.tandem_loaded = LoadedModel(sources_of(getattr(plain, "name_or_path", "")))
    return plain.tandem_loaded


def sources_of(name: str, revision: str = "main") -> list[Source]:
    """Find a model's folder, or else its revisions in the hub's cache: this one first, and then the newest."""
    if name and Path(name).is_dir():
        folder = Path(name).resolve()
        return [Source(str(folder), None, folder)]
    repository = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    branch = repository / "refs" / revision
    commit = branch.read_text() if branch.is_file() else revision
    folders = sorted(repository.glob("snapshots/*"), key=lambda one: (one.name != commit, -one.stat().st_mtime))
    return [Source(name, folder.name, folder) for folder in folders]
