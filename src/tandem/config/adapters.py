"""Recognises an adapter folder where a model is named, and finds the model that it belongs to."""

import json
from pathlib import Path
from typing import Any

from tandem.config.model import ModelConfig
from tandem.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def adapter_folder(name: str, revision: str = "main") -> Path | None:
    """The folder of this model if it is an adapter, on the disk or in the hub's cache. None for a whole model."""
    folder = Path(name)
    if not folder.is_dir():
        import huggingface_hub as hub

        try:
            cached = hub.try_to_load_from_cache(name, ADAPTER_CONFIG, revision=revision)
        except (OSError, ValueError):  # it is no hub name
            return None
        if not isinstance(cached, str):
            return None
        folder = Path(cached).parent
        if (folder / "config.json").exists():  # its weights may not have been fetched yet
            return None
    is_whole = any(any(folder.glob(pattern)) for pattern in WHOLE_WEIGHTS)
    return folder if (folder / ADAPTER_CONFIG).is_file() and not is_whole else None


def adapter_settings(folder: Path) -> dict[str, Any]:
    """Read an adapter's config. Raises InputError unless it is a LoRA adapter that names its base model."""
    file = folder / ADAPTER_CONFIG
    try:
        settings = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"model.name: cannot read {file}: {error}. Save the adapter again.") from None
    if settings.get("peft_type") != "LORA":
        raise InputError(f"model.name: {folder} is a {settings.get('peft_type')} adapter, not LoRA. Merge it first.")
    base = settings.get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise InputError(f"model.name: the adapter names no model. Set base_model_name_or_path in {file}.")
    return settings


def base_of(model: ModelConfig) -> ModelConfig | None:
    """The model that an adapter belongs to, which may be an adapter too. None for a whole model."""
    folder = adapter_folder(model.name, model.revision)
    if folder is None:
        return None
    settings = adapter_settings(folder)
    name = settings["base_model_name_or_path"]
    # peft keeps a path as it was typed, in a working directory that was most likely above the adapter.
    places = (Path(name).expanduser(), *(parent / name for parent in folder.absolute().parents))
    found = next((place for place in places if place.is_dir() and place.resolve() != folder.resolve()), None)
    name = str(found.resolve()) if found else name
    return model.model_copy(update={"name": name, "revision": settings.get("revision") or "main"})


def lineage(model: ModelConfig) -> list[ModelConfig]:
    """The model, then each one that it builds on. The last is a whole model."""
    models = [model]
    while base := base_of(models[-1]):
        if base in models:
            file = Path(models[-1].name, ADAPTER_CONFIG)
            raise InputError(f"model.name: the adapter builds on itself. Correct base_model_name_or_path in {file}.")
        models.append(base)
    return models
