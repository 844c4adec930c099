"""Writes the files of a model besides its weights, in the form that those of the starting model had.

`save_pretrained` writes for the installed `transformers` alone, and other readers get that wrong without an error:
version 4 misses the `rope_theta`. So the original files are kept, with only what has changed written into them.
"""

import filecmp
import inspect
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from tandem.model.loaded import loaded, sources_of
from tandem.model.processor import PROCESSOR_FILES

Settings = dict[str, Any]

TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
DTYPE_KEYS = ("dtype", "torch_dtype")
# These say how something was loaded or is run, and not what it is.
PASSING_KEYS = (*DTYPE_KEYS, "_name_or_path", "transformers_version", "is_local", "local_files_only", "return_dict")


def save_config(model: Any, config: Any, folder: Path, dtype: torch.dtype) -> None:
    """Write `config` as the model's config.json, and copy the code that goes with it."""
    source = _first_with("config.json", [source.folder for source in loaded(model).sources])
    original = _read(source / "config.json") if source else {}
    config.save_pretrained(folder)
    settings = _read(folder / "config.json")
    if original.get("model_type") == config.model_type:

        def meaning(text: Settings) -> Settings:
            _write(folder / "config.json", text)
            read = type(config).from_json_file(folder / "config.json")
            return _lasting(json.loads(read.to_json_string(use_diff=False)))

        kept = _with_changes(original, meaning(original), meaning(settings))
        settings = kept if meaning(kept) == meaning(settings) else settings  # an old key may override a changed one
    name = str(dtype).removeprefix("torch.")
    _write(folder / "config.json", _with_dtype(settings, name) | {"dtype": name})
    if source and source != folder.resolve():
        code = [path.name for path in source.glob("*.py")] if getattr(config, "auto_map", None) else []
        _copy(code, source, folder)


def save_processor(model: Any, folder: Path) -> None:
    """Write the settings of the model's processor, with those that the run has changed."""
    record = loaded(model)
    source = record.processor_folder or _first_with("config.json", [source.folder for source in record.sources])
    if source and source.resolve() != folder.resolve() and model.config.get_text_config() is not model.config:
        _copy(list(PROCESSOR_FILES), source, folder)
    if not (record.processor and record.processor.is_changed and record.processor.placeholder is not None):
        return
    processor = record.processor.inner
    images = json.loads(processor.image_processor.to_json_string())
    _write(folder / "preprocessor_config.json", images | {"processor_class": type(processor).__name__})
    file = folder / "processor_config.json"
    settings = _read(file) if file.exists() else {}
    own = inspect.signature(type(processor)).parameters.keys() - {*processor.get_attributes(), "chat_template"}
    settings |= {name: value for name, value in vars(processor).items() if name in own and isinstance(value, int | str)}
    _write(file, settings | ({"image_processor": images} if "image_processor" in settings else {}))


def save_generation_config(model: Any, folder: Path) -> None:
    """Write generation_config.json. `save_pretrained` would refuse the contradictory settings of some checkpoints."""
    model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


def save_tokenizer(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write the tokenizer, after any config.json. It keeps its original files unless its vocabulary has changed."""
    own = [source for source in loaded(model).sources if source.name == tokenizer.name_or_path]
    source = _first_with(TOKENIZER_CONFIG, [one.folder for one in own or sources_of(tokenizer.name_or_path)])
    if source is None:
        tokenizer.save_pretrained(folder)
        return
    vocabulary = [*VOCABULARY_FILES, *tokenizer.vocab_files_names.values()]
    with tempfile.TemporaryDirectory() as temporary:
        kept, resaved = Path(temporary), Path(temporary, "resaved")
        _copy([*vocabulary, TOKENIZER_CONFIG, SPECIAL_TOKENS], source, kept)
        _copy(["config.json"], folder, kept)  # it has a say in which class reads the others
        tokenizer.save_pretrained(folder)
        original, settings = _read(kept / TOKENIZER_CONFIG), _read(folder / TOKENIZER_CONFIG)
        if "auto_map" in original:  # its class is the checkpoint's own code, which is not to be run here
            return
        AutoTokenizer.from_pretrained(kept, trust_remote_code=False).save_pretrained(resaved)
        written = [name for name in vocabulary if (folder / name).exists()]
        if filecmp.cmpfiles(folder, resaved, written, shallow=False)[0] == written:
            before, after = _lasting(_read(resaved / TOKENIZER_CONFIG)), _lasting(settings)
            if "chat_template" in original and isinstance(tokenizer.chat_template, str):
                after["chat_template"] = tokenizer.chat_template
            settings = _with_changes(original, before, after)
            _copy(vocabulary, kept, folder)
            if (kept / SPECIAL_TOKENS).exists():
                tokens = _with_changes(_read(kept / SPECIAL_TOKENS), before, after)
                _write(folder / SPECIAL_TOKENS, {key: value for key, value in tokens.items() if "_token" in key})
        elif settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = original.get("tokenizer_class", "TokenizersBackend")
    if isinstance(settings.get("extra_special_tokens"), list) and not original.get("extra_special_tokens"):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")  # version 4 fails on that list
    _write(folder / TOKENIZER_CONFIG, settings)
    if not tokenizer.chat_template and source != folder.resolve():
        _copy(["chat_template.json"], source, folder)  # the processor's


def _with_changes(original: Settings, before: Settings, after: Settings) -> Settings:
    """Apply to `original` the changes that lead from `before` to `after`."""
    result = {key: value for key, value in original.items() if key in after or key not in before}
    for key, value in after.items():
        if value == before.get(key):
            continue
        if all(isinstance(one, dict) for one in (original.get(key), before.get(key), value)):
            result[key] = _with_changes(original[key], before[key], value)
        elif key == "rope_parameters" and key not in original and value:
            result |= {"rope_theta": value.get("rope_theta"), "rope_scaling": value}
        else:
            result[key] = value
    return result


def _lasting(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _lasting(value) for key, value in settings.items() if key not in PASSING_KEYS}


def _with_dtype(settings: Any, name: str) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: name if key in DTYPE_KEYS else _with_dtype(value, name) for key, value in settings.items()}


def _first_with(name: str, folders: list[Path]) -> Path | None:
    return next((folder for folder in folders if (folder / name).is_file()), None)


def _copy(names: list[str], source: Path, target: Path) -> None:
    for name in names:
        if (source / name).is_file():
            shutil.copyfile(source / name, target / name)


def _read(path: Path) -> Settings:
    return json.loads(path.read_bytes())


def _write(path: Path, settings: Settings) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
