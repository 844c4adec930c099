"""Recognises an adapter folder where a model is named, and finds the model that it belongs to."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tandem.config.model import ModelConfig
from tandem.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
BASE_NAME = "base.txt"  # among a run's model settings, the path of the frozen weights that it has saved
WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
# With these options of peft, an adapter is no longer a fixed change of the model's weights.
UNMERGEABLE = ("layer_replication", "alora_invocation_tokens", "arrow_config", "megatron_config")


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


def check_options(key: str, settings: Mapping[str, Any]) -> None:
    """Raise InputError for an option of LoRA with which the adapter cannot be merged into its base model."""
    for option in UNMERGEABLE:
        if settings.get(option):
            raise InputError(f"{key}: an adapter with {option} cannot be merged into a model. Train without it.")


def adapter_settings(folder: Path) -> dict[str, Any]:
    """Read an adapter's config. Raises InputError unless it is a LoRA adapter that names its base model."""
    file = folder / ADAPTER_CONFIG
    try:
        settings = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"model.name: cannot read {file}: {error}. Save the adapter again.") from None
    if settings.get("peft_type") != "LORA":
        raise InputError(f"model.name: {folder} is a {settings.get('peft_type')} adapter, not LoRA. Merge it first.")
    check_options("model.name", settings)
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
    name = _located(settings["base_model_name_or_path"], folder.resolve())
    revision = settings.get("revision") or "main"
    if model.base_revision and not adapter_folder(name, revision):
        revision = model.base_revision
    return model.model_copy(update={"name": name, "revision": revision})


def saved_base(settings: Path | None) -> Path | None:
    """Find the frozen weights that a run's model settings name. None if the run did not have to save any."""
    if not settings or not (settings / BASE_NAME).exists():
        return None
    base = Path(_located((settings / BASE_NAME).read_text(encoding="utf-8"), settings.resolve()))
    if not base.is_dir():
        raise InputError(f"The run's frozen weights were in {base}, which is gone. Put it in {settings.parent}.")
    return base


def _located(name: str, adapter: Path) -> str:
    """Find an adapter's base. peft keeps a path as it was typed, in a working directory that it does not record."""
    path = Path(name).expanduser()
    places = [path, *(parent / path for parent in adapter.parents)]
    if re.fullmatch(r"base-[0-9a-f]{8}", path.name):  # Tandem named it by its weights, and it may have moved since
        places += [parent / path.name for parent in adapter.parents]
        return next((str(place.resolve()) for place in places if place.is_dir()), name)
    models = {place.resolve() for place in places if (place / "config.json").is_file() or adapter_folder(str(place))}
    # What the adapter's own run has saved has the adapter in it already.
    runs = [parent for parent in adapter.parents if (parent / "run.json").is_file()]
    saved = {adapter, *(run / one for run in runs for one in ("model", "best") if not path.is_absolute())}
    found = sorted(map(str, models - saved))
    if len(found) > 1:
        raise InputError(
            f"model.name: the adapter's base model {name!r} may be {' or '.join(found)}. Write its whole path as "
            f"base_model_name_or_path in {adapter / ADAPTER_CONFIG}."
        )
    return found[0] if found else name


def lineage(model: ModelConfig) -> list[ModelConfig]:
    """The model, then each one that it builds on. The last is a whole model."""
    models = [model]
    while base := base_of(models[-1]):
        if base in models:
            file = Path(models[-1].name, ADAPTER_CONFIG)
            raise InputError(f"model.name: the adapter builds on itself. Correct base_model_name_or_path in {file}.")
        models.append(base)
    return models
