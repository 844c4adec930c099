"""The policy and the rewards, from the forms in which a TRL script passes them."""

import copy
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from tandem.config.locations import check_model, is_hub_name
from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.model import loading, lora
from tandem.model.base import with_adapters
from tandem.model.build import whole_model
from tandem.model.loaded import loaded
from tandem.model.processor import Processor
from tandem.model.quantization import check_bitsandbytes, quantize, quantized_by
from tandem.model.reference import frozen_copy
from tandem.model.sharding.lazy import load_lazily
from tandem.model.towers import vision_prefixes
from tandem.rewards.scorer import Reward
from tandem.run.pinning import commit_of
from tandem.system.processor import has_bfloat16
from tandem.trl.config import GRPOConfig
from tandem.trl.generation import as_dict
from tandem.trl.translate import asks_for_bfloat16

CONVERTED = "_tandem_converted"  # marks a model whose float32 weights stand for those of its config's type


def name_of(model: Any) -> str:
    """The name of a model that was given as a name, a folder or an object."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise InputError(f"model: should be a name, a folder or a transformers model, not {model!r:.60}.")
    return getattr(model.config, "name_or_path", "") or type(model).__name__


def newest_commit(model: Any, args: GRPOConfig) -> str | None:
    """Find the commit to pin a model to, if the script gives a hub name and no revision."""
    is_on_hub = isinstance(model, str) and is_hub_name(model) and not Path(model).exists()
    if not is_on_hub or as_dict(args, "model_init_kwargs").get("revision"):
        return None
    return commit_of("model", model, None, cache_first=False)


def load_policy(model: Any, tokenizer: Any, peft_config: Any, config: Config) -> tuple[Any, Any]:
    """Load the model to train, with its adapters, and its tokenizer."""
    by_name = not isinstance(model, torch.nn.Module)
    if by_name:
        check_model("model", config.model.name, config.model.revision)
    if tokenizer is None:
        if not by_name and not model.config.name_or_path:
            raise InputError("processing_class: is required for a model that was not loaded from a folder or the hub.")
        tokenizer = loading.load_tokenizer(config.model)
    elif not isinstance(getattr(tokenizer, "tokenizer", tokenizer), transformers.PreTrainedTokenizerBase):
        raise InputError(f"processing_class: should be a tokenizer or a processor, not a {type(tokenizer).__name__}.")
    if peft_config is not None:
        lora.check_lora("peft_config", peft_config)
        if lora.has_adapters(model):
            raise InputError("peft_config: the model already has adapters. Remove peft_config, or merge them first.")
    elif lora.has_adapters(model):
        lora.check_lora("model", model.active_peft_config)
    elif config.model.quantize:
        raise InputError("peft_config: is required, because weights in 4 bits cannot be trained. Pass a LoraConfig.")

    alone = config.trainer.parallel.processes == 1
    if by_name:  # lazily, so that each rank reads its own part, and a frozen base stays in its file's type
        whole = config.with_model(train_vision=True).model  # as in TRL, nothing is frozen unless the script does it
        model = loading.load_model(whole) if alone and peft_config is None else load_lazily(whole)
    if hasattr(tokenizer, "image_processor"):
        loaded(model).processor = Processor(config.model, model.config, given=tokenizer)
    model = quantize(model, config.model, loading.training_device())
    if peft_config is not None:
        model = with_adapters(model, peft_config, config.run.seed, loading.training_device() if alone else None)
    return whole_model(model) if alone else model, tokenizer


def trains_vision(model: Any) -> bool:
    """Whether the script has left any of the vision tower's weights, or of its adapters, to be trained."""
    prefixes = vision_prefixes(model)
    return any(weight.requires_grad for name, weight in model.named_parameters() if name.startswith(prefixes))


def quantization(model: Any, args: GRPOConfig, given: Any) -> Any:
    """Find the `BitsAndBytesConfig` that a script gives, or that its model was loaded with. None if there is none."""
    in_options = as_dict(args, "model_init_kwargs").get("quantization_config")
    if isinstance(model, torch.nn.Module):
        if given or in_options:
            raise InputError("quantization_config: applies only to a model's name. Pass it to from_pretrained instead.")
        if quantized_by(model):  # by an earlier trainer
            return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        own = getattr(model.config, "quantization_config", None) if getattr(model, "is_quantized", False) else None
        if own is not None:
            check_bitsandbytes("model", own)
        return own
    if given and in_options:
        raise InputError("quantization_config: is also in model_init_kwargs. Keep one of the two.")
    settings = given or in_options
    if not settings:
        return None
    settings = transformers.BitsAndBytesConfig.from_dict(settings) if isinstance(settings, dict) else settings
    check_bitsandbytes("quantization_config", settings)
    if settings.llm_int8_skip_modules not in (None, ["lm_head"]):
        raise InputError("quantization_config: llm_int8_skip_modules is not supported. Load the model, and pass that.")
    return settings


def tokenizer_of(processing_class: Any) -> Any:
    """The tokenizer itself, or that of a processor, with the processor's chat template."""
    if isinstance(processing_class, transformers.PreTrainedTokenizerBase):
        return processing_class
    tokenizer = copy.copy(processing_class.tokenizer)
    tokenizer.chat_template = getattr(processing_class, "chat_template", None) or tokenizer.chat_template
    return tokenizer


def saved_dtype(model: Any, args: GRPOConfig, config: Config) -> torch.dtype:
    """The type in which the script loaded the model, or asked for it to be loaded. Call it before `load_policy`."""
    if isinstance(model, torch.nn.Module):
        asked: Any = model.config.dtype if vars(model).get(CONVERTED) else model.dtype
    else:
        given = as_dict(args, "model_init_kwargs")
        asked = given.get("dtype", given.get("torch_dtype", "float32"))
        if asked in ("auto", None):
            check_model("model", config.model.name, config.model.revision)
            asked = loading.load_architecture(config.model).dtype or "float32"
    if (name := str(asked).removeprefix("torch.")) not in ("float32", "float64", "bfloat16", "float16"):
        raise InputError(f"model_init_kwargs: the dtype {name!r} is not supported. Use float32, bfloat16 or float16.")
    return torch.float32 if name == "float64" else getattr(torch, name)


def remember_dtype(model: Any, dtype: torch.dtype) -> None:
    """Keep the type in the model's config, which scripts save over config.json, and a later trainer reads."""
    model.config.dtype = dtype
    vars(model)[CONVERTED] = True


def reference(model: Any, new_adapters: bool) -> Any:
    """Copy the model as it is now, for the KL penalty. None where switching the adapters off will do."""
    if lora.has_adapters(model) and model.active_peft_config.bias == "none":  # PiSSA and its kin start above zero
        untrained = not any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
        if untrained and (new_adapters or not model.active_peft_config.modules_to_save):
            return None
    return frozen_copy(model)


def notices(model: Any, args: GRPOConfig, peft_config: Any, four_bits: Any) -> Iterator[str]:
    """Yield a note for each way in which this model will be trained otherwise than TRL would train it."""
    settings = model.config.get_text_config()
    converted = getattr(peft_config, "target_parameters", None)  # peft maps the targets of fused experts to these
    if not converted and (absent := lora.absent_targets(model, getattr(peft_config, "target_modules", None))):
        yield f"peft_config: the model has no layer named {', '.join(absent)}, so only the other targets are trained."
    if quantized_by(model) == "tandem" and getattr(four_bits, "bnb_4bit_use_double_quant", False):
        yield "bnb_4bit_use_double_quant: the scales are not quantized, so a weight takes 4.5 bits and not 4.1."
    if asks_for_bfloat16(args) and not torch.cuda.is_available() and not has_bfloat16():
        yield "bf16: this CPU has no bfloat16 instructions, so Tandem computes in float32."
    rates = [module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    if not args.disable_dropout and (any(rates) or getattr(settings, "attention_dropout", None)):
        yield "Dropout is always off, lora_dropout included. Set disable_dropout=True to silence this."
    if args.router_aux_loss_coef is None and getattr(settings, "router_aux_loss_coef", None):
        yield "The router's auxiliary loss is always off. Set router_aux_loss_coef=0.0 to silence this."


def as_rewards(functions: Any, tokenizers: Any, weights: Sequence[float] | None) -> list[Reward]:
    """Turn `reward_funcs`, with their tokenizers and weights, into Tandem's rewards."""
    functions = _listed(functions)
    tokenizers = _listed(tokenizers) or [None] * len(functions)
    weights = [1.0] * len(functions) if weights is None else weights
    for name, values in (("reward_processing_classes", tokenizers), ("reward_weights", weights)):
        if len(values) != len(functions):
            raise InputError(f"{name}: has {len(values)} entries for {len(functions)} reward_funcs. Give one for each.")
    return [_reward(*parts) for parts in zip(functions, tokenizers, map(float, weights), strict=True)]


def _reward(function: Any, tokenizer: Any, weight: float) -> Reward:
    if isinstance(function, str | os.PathLike):
        function = os.fspath(function)
        check_model("reward_funcs", function, "main")
    elif not callable(function):
        raise InputError(f"reward_funcs: {function!r:.60} is not a function, a model or a model's name.")
    return Reward(function, weight, tokenizer=tokenizer)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
