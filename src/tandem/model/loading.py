"""Reads Hugging Face model folders."""

import copy
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

from tandem.config.adapters import base_of, lineage
from tandem.config.model import ModelConfig
from tandem.errors import InputError, TandemError, if_out_of_memory
from tandem.kernels.compact import widened
from tandem.model.loaded import loaded, sources_of
from tandem.model.merging import NF4_NOTE, merge_adapter, round_to_nf4, saved_vocabulary
from tandem.model.processor import PROCESSOR_FILES, Processor
from tandem.model.storage import Storage, store_weights
from tandem.model.towers import frozen_towers, towers_of
from tandem.model.weight_files import QUANTIZATIONS, WeightFiles, file_of
from tandem.system import status


def load_architecture(config: ModelConfig) -> Any:
    """Load the model's own config, without its weights and without its wishes for how to run."""
    if base := base_of(config):
        architecture = load_architecture(base)
        with _reading(config, "weights"):
            if vocabulary := saved_vocabulary(config):
                architecture.get_text_config().vocab_size = vocabulary
        return architecture
    architecture = stored_architecture(config)
    quantization = vars(architecture).pop("quantization_config", None)
    if quantization and quantization.get("quant_method") not in QUANTIZATIONS:
        raise InputError(
            f"model.name: {config.name} is a quantized model, and not in FP8 or MXFP4. Choose its full-precision "
            'original; model.quantize = "nf4" loads that in 4 bits.'
        )
    architecture._attn_implementation = None
    _ask_for_logits_only(architecture)
    return architecture


def is_quantized_checkpoint(config: ModelConfig) -> bool:
    """Whether the model's files, or those of an adapter's base, are in FP8 or MXFP4."""
    return bool(getattr(stored_architecture(lineage(config)[-1]), "quantization_config", None))


def stored_architecture(config: ModelConfig) -> Any:
    """Load a whole model's config.json as it is."""
    with _reading(config, "config"):
        return AutoConfig.from_pretrained(config.name, revision=config.revision, trust_remote_code=False)


def auto_class(architecture: Any) -> Any:
    """Choose the auto class that gives the class which the checkpoint names, and so keeps a vision tower."""
    text_only = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(architecture), None)
    is_named = text_only is not None and text_only.__name__ in (architecture.architectures or ())
    has_tower = type(architecture) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if has_tower and not is_named else AutoModelForCausalLM


def empty_model(architecture: Any) -> Any:
    """Build a model on the meta device, where it has no weights."""
    with torch.device("meta"):
        return auto_class(architecture).from_config(copy.deepcopy(architecture), trust_remote_code=False)


def _ask_for_logits_only(architecture: Any) -> None:
    for settings in (architecture, architecture.get_text_config()):
        settings.return_dict = True
        settings.output_attentions = False
        settings.output_hidden_states = False


def load_tokenizer(config: ModelConfig) -> Any:
    """Load the model's tokenizer. An adapter without one has that of its base model."""
    with _reading(config, "tokenizer"):
        base = base_of(config)
        if base and not file_of(config, "tokenizer_config.json"):
            return load_tokenizer(base)
        # The architecture has a say in which class reads the files, and an adapter's folder does not name it.
        options = {"config": load_architecture(base)} if base else {}
        tokenizer = AutoTokenizer.from_pretrained(
            config.name, revision=config.revision, trust_remote_code=False, **options
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes up an empty one
        raise InputError(f"model.name: {config.name} has no tokenizer. Save the tokenizer in the same folder.")
    return tokenizer


def take_processor_template(tokenizer: Any, config: ModelConfig) -> bool:
    """Give a tokenizer the processor's chat template, since its own may not show images. True if they differed."""
    before = tokenizer.chat_template
    with _reading(config, "tokenizer"):
        if file := file_of(config, "chat_template.json"):
            tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    return tokenizer.chat_template != before


def decode(tokenizer: Any, ids: list[int], **options: bool) -> str:
    """Turn token ids into text. Ids that only pad the model's vocabulary, and that the tokenizer lacks, have none."""
    size = math.inf if getattr(tokenizer, "is_fast", False) else len(tokenizer)  # fast ones leave them out
    return tokenizer.decode([token for token in ids if token < size], **options)


def load_model(config: ModelConfig, **options: Any) -> Any:
    """Load the model in float32, with its towers frozen unless it trains them. An adapter is merged into its base."""
    if base := base_of(config):
        model = load_model(base, **options)
        with _reading(config, "adapter"):
            if file_of(config, NF4_NOTE):
                round_to_nf4(model)
            if generation := _generation_config(config):
                add_stop_tokens(model, _as_list(generation.eos_token_id))
            _take_own_processor(model, config)
            return merge_adapter(model, config)
    architecture = load_architecture(config)
    load = _load_decoded if is_quantized_checkpoint(config) else _load_as_stored
    with _reading(config, "weights"), _without_progress_bars():
        model, report = load(
            config,
            architecture,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # it would swap in kernels from the hub
            **options,
        )
    if mismatched := sorted(report["mismatched_keys"]):
        name, saved, wanted = mismatched[0]
        raise InputError(
            f"model.name: in {config.name}, {name} has the shape {tuple(saved)}, but config.json asks for "
            f"{tuple(wanted)}. Use the config.json that belongs to these weights."
        )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with noise
        raise InputError(
            f"model.name: {config.name} lacks {len(missing)} of the weights of a {type(model).__name__}, such as "
            f"{missing[0]}. Choose a complete causal language model."
        )
    for tower in frozen_towers(model, config.train_vision).values():
        tower.requires_grad_(False)
    for name in (*PROCESSOR_FILES, "chat_template.json") if towers_of(model) else ():
        file_of(config, name)  # saves copy them
    loaded(model).sources = sources_of(config.name, config.revision)[:1]
    loaded(model).processor = Processor(config, architecture)
    return model


def take_saved_processor(model: Any, settings: Path | None) -> None:
    """Give the model the processor that a run has saved among its settings, if there is one."""
    if settings:
        _take_own_processor(model, ModelConfig(name=str(settings)))


def _take_own_processor(model: Any, config: ModelConfig) -> None:
    """Let the processor in a folder without a whole model take the place of the whole model's."""
    if towers_of(model) and (files := [file for name in PROCESSOR_FILES if (file := file_of(config, name))]):
        loaded(model).processor = Processor(config, model.config)
        loaded(model).processor_folder = files[0].parent


def _load_as_stored(config: ModelConfig, architecture: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    load = auto_class(architecture).from_pretrained
    return load(config.name, config=architecture, revision=config.revision, **options)


def _load_decoded(config: ModelConfig, architecture: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Load an FP8 or MXFP4 checkpoint as a plain model."""
    files = WeightFiles(config)
    is_lazy = options.get("device_map") == "meta"
    tensors = {name: files.like(name) if is_lazy else widened(files.read(name)).contiguous() for name in files.names}
    model, report = type(empty_model(architecture)).from_pretrained(
        None, config=architecture, state_dict=tensors, generation_config=_generation_config(config), **options
    )
    model.name_or_path = model.config.name_or_path = config.name
    return model, report


def _generation_config(config: ModelConfig) -> Any:
    file = file_of(config, "generation_config.json")
    return file and GenerationConfig.from_pretrained(file.parent)


def training_device() -> torch.device:
    """Return this process's GPU, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def prepare(model: Any, storage: Storage | None = None, read: Callable[[Tensor], Tensor] = Tensor.detach) -> Any:
    """Put a model in eval mode on the training device, with float32 weights of which the frozen ones may be compact."""
    if model.config.is_encoder_decoder or getattr(model, "is_quantized", False):
        kind = "an encoder-decoder" if model.config.is_encoder_decoder else "a quantized"
        raise InputError(f"model.name: {type(model).__name__} is {kind} model. Choose a plain decoder-only one.")
    _ask_for_logits_only(model.config)
    store_weights(model, storage or Storage(), training_device(), read)
    model.to(training_device(), torch.float32)  # the buffers
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default one drops the cap
    return model.eval()


def check_trainable(model: Any) -> None:
    """Raise InputError if the model has no weight that training could change, or could not be saved."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("model: all its weights are frozen. Load saved adapters with is_trainable=True.")
    if len(getattr(model, "peft_config", ())) > 1 and len(model.base_model.active_adapters) > 1:
        raise InputError("model: several adapters are active, and only one can be saved. Merge the others first.")


def context_length(architecture: Any) -> int | None:
    """Return the longest sequence in which a token's log-probability does not depend on what follows it."""
    text = architecture.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if settings.get("rope_type") == "longrope":  # one token more changes the rotation of every token
            return settings["original_max_position_embeddings"]
    length = getattr(text, "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def stop_token_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """Collect every token that any of the model's files calls an end. Nothing else in its generation config is used."""
    sources = (tokenizer, model.config, model.config.get_text_config(), getattr(model, "generation_config", None))
    return frozenset(token for source in sources for token in _as_list(getattr(source, "eos_token_id", None)))


def add_stop_tokens(model: Any, ids: Iterable[int]) -> bool:
    """Make the model's own `generate`, and so any saved copy, stop at these tokens too. Returns whether any was new."""
    generation = model.generation_config
    declared = _as_list(generation.eos_token_id)
    if added := sorted(set(ids) - set(declared)):
        generation.eos_token_id = declared + added
        generation._from_model_config = False  # or transformers 4 would derive it from config.json again
    return bool(added)


def _as_list(ids: Any) -> list[int]:
    return [token for token in (ids if isinstance(ids, list | tuple) else [ids]) if token is not None]


@contextmanager
def _reading(config: ModelConfig, part: str) -> Iterator[None]:
    doing = f"{'loading' if _is_on_disk(config, part) else 'downloading'} the {part} of {config.name}"
    try:
        with status.doing(doing), if_out_of_memory(doing, "`tandem plan` shows what fits."):
            yield
    except TandemError:
        raise
    except Exception as error:  # a damaged folder can fail anywhere in transformers and tokenizers
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"model.name: cannot load the {part} of {config.name}: {cause}") from error


def _is_on_disk(config: ModelConfig, part: str) -> bool:
    if Path(config.name).is_dir():
        return True
    cached = try_to_load_from_cache(config.name, "config.json", revision=config.revision)
    names = [path.name for path in Path(cached).parent.iterdir()] if isinstance(cached, str) else []
    if part != "weights":
        return any(name.startswith(part) for name in names)
    weights = [name for name in names if name.endswith((".safetensors", ".bin"))]
    shards = re.search(r"-of-(\d+)", " ".join(weights))
    return len(weights) >= (int(shards[1]) if shards else 1)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            transformers.logging.enable_progress_bar()
