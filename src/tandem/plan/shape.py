"""The sizes that decide a run's memory, from the model's config and a few prompts."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from tandem.config.locations import check_model
from tandem.config.model import LoraConfig, ModelConfig
from tandem.config.schema import Config
from tandem.config.sources import locations
from tandem.data import Encoder, MixedPrompts, open_mix, prompt_limit
from tandem.data.chat_file import with_chat_template
from tandem.errors import InputError
from tandem.model import loading
from tandem.model.exact.experts import experts_of
from tandem.model.lora import EXPERT_STACKS
from tandem.model.processor import Processor
from tandem.model.recurrent import is_recurrent, state_size
from tandem.model.towers import towers_of

ASSUMED_PROMPT_TOKENS = 512
PROMPTS_MEASURED = 256


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model and of its prompts."""

    architecture: Any
    parameters: int
    undivided: int  # of them, those that tensor parallelism leaves whole: norms, biases and experts
    ends: int  # those of the embedding and the head, once if they are tied
    stored_bytes: int  # of one parameter in the checkpoint
    linears: list[tuple[str, int, int]]  # the name, inputs and outputs of each but the head
    layers: int
    hidden: int
    query: int  # the width of all heads together
    key: int
    intermediate: int  # as far as one token uses it
    vocabulary: int
    routes: int  # how many experts a token goes to in a layer; 0 in a dense model
    stacks: list[tuple[str, int, int]]  # as `linears`, for stacks of experts: the inputs and outputs of all together
    towers: int  # the parameters that text never passes through
    cached: int  # the keys and values of one token, in all layers
    states: int  # the float32 numbers that the recurrent layers keep for one sequence
    recurrent: list[int]  # the width of each recurrent layer's queries, keys and values together
    teacher: "ModelShape | None" = None  # if it is another model
    prompt_tokens: int = ASSUMED_PROMPT_TOKENS  # the longest
    prompt_basis: str = "assumed"
    has_images: bool = False

    @property
    def head(self) -> int:
        """The parameters of the head, or of the embedding."""
        return self.vocabulary * self.hidden

    @property
    def layer(self) -> float:
        """The parameters of one layer."""
        return (self.parameters - self.ends - self.towers) / self.layers

    def share(self, tensor: int) -> float:
        """Count the parameters on one of so many tensor-parallel ranks."""
        return self.undivided + (self.parameters - self.undivided) / tensor

    def adapted(self, lora: LoraConfig | None) -> list[tuple[str, int, int]]:
        """List the linear layers that get adapters."""
        if lora is None:
            return []
        endings = tuple(f".{target}" for target in lora.target_modules or ())
        return [linear for linear in self.linears if not endings or f".{linear[0]}".endswith(endings)]

    def adapter_parameters(self, lora: LoraConfig | None, tensor: int = 1) -> float:
        """Count the adapters' parameters, on one of so many tensor-parallel ranks."""
        if lora is None:
            return 0
        widths = sum(inputs + outputs / tensor for _, inputs, outputs in self.adapted(lora))
        for name, inputs, outputs in self.stacks:
            parts = EXPERT_STACKS.get(name, ())
            if not lora.target_modules or {name, *parts} & set(lora.target_modules):
                widths += (inputs + outputs) * (2 if name == "gate_up_proj" else 1)  # peft doubles its rank
        return lora.rank * widths


def read_shape(config: Config) -> ModelShape:
    """Measure the model and a few of the prompts. It loads no weights."""
    shape = _named_shape("model.name", config.model)
    tokens, basis, has_images = _longest_prompt(config, shape.architecture)
    return replace(with_teacher(shape, config), prompt_tokens=tokens, prompt_basis=basis, has_images=has_images)


def with_teacher(shape: ModelShape, config: Config) -> ModelShape:
    """Add the teacher's sizes, if it is another model."""
    teacher = config.teacher_model
    return replace(shape, teacher=_named_shape("teacher.name", teacher)) if teacher else shape


def _named_shape(key: str, model: ModelConfig) -> ModelShape:
    check_model(key, model.name, model.revision)
    shape = model_shape(loading.load_architecture(model))
    if shape is None:
        raise InputError(f"{key}: {model.name} is not a causal language model. Choose one.")
    return shape


def model_shape(architecture: Any) -> ModelShape | None:
    """Measure a model on the meta device. None if `transformers` has no causal language model for this config."""
    try:
        model = loading.empty_model(architecture)
    except ValueError:
        return None
    text = model.config.get_text_config()
    layers = text.num_hidden_layers
    text = text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    vocabulary, hidden = head.weight.shape
    heads = getattr(text, "num_attention_heads", None) or 1
    head_size = getattr(text, "head_dim", None) or hidden // heads
    mlp = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None) or 4 * hidden
    routes = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 0
    key = (getattr(text, "num_key_value_heads", None) or heads) * head_size
    weights = list(model.parameters())
    towers = nn.ModuleList(towers_of(model).values())
    outside = {head, *towers.modules()}
    modules = {name: module for name, module in model.named_modules() if module not in outside}
    recurrent = [module for module in modules.values() if is_recurrent(module)]
    attention = [_cached_by(module, 2 * key) for module in modules.values() if hasattr(module, "is_causal")]
    return ModelShape(
        architecture=architecture,
        parameters=sum(weight.numel() for weight in weights),
        undivided=sum(weight.numel() for weight in weights if weight.ndim != 2),
        ends=sum(weight.numel() for weight in {embedding.weight, head.weight}),
        stored_bytes=head.weight.itemsize,
        linears=[
            (name, *(module.weight.shape if isinstance(module, Conv1D) else module.weight.shape[::-1]))
            for name, module in modules.items()
            if isinstance(module, nn.Linear | Conv1D)
        ],
        layers=layers,
        hidden=hidden,
        query=heads * head_size,
        key=key,
        intermediate=(max(mlp) if isinstance(mlp, list) else mlp) * max(1, routes),
        vocabulary=vocabulary,
        routes=routes,
        stacks=[
            (name, len(weight) * weight.shape[2], len(weight) * weight.shape[1])
            for _, experts in experts_of(model)
            for name, weight in experts.named_parameters(recurse=False)
            if weight.ndim == 3
        ],
        towers=sum(weight.numel() for weight in towers.parameters()),
        cached=sum(attention) if attention or recurrent else 2 * key * layers,
        states=sum(map(state_size, recurrent)),
        recurrent=[
            sum(part.in_channels for part in each.modules() if isinstance(part, nn.Conv1d)) for each in recurrent
        ],
    )


def _cached_by(attention: Any, usual: int) -> int:
    """Count the numbers that an attention layer caches for a token."""
    if getattr(attention, "is_kv_shared_layer", False):
        return 0
    return 2 * attention.k_proj.out_features if isinstance(getattr(attention, "k_proj", None), nn.Linear) else usual


def _longest_prompt(config: Config, architecture: Any) -> tuple[int, str, bool]:
    """Return its tokens, how that is known, and whether any prompt that was measured has an image."""
    data = config.data
    limit = prompt_limit(config, config.generator.usable_context(loading.context_length(architecture)))
    if data.train and all(Path(source).exists() for source in locations(data.train)):  # none needs a download
        try:
            tokenizer = loading.load_tokenizer(config.model)
            mix = open_mix(data.train, data, "train")
            if mix.has_images:
                loading.take_processor_template(tokenizer, config.model)
            processor = Processor(config.model, architecture)
            prompts = MixedPrompts(mix, Encoder(with_chat_template(tokenizer, data), data, processor=processor), limit)
        except InputError:
            pass  # a plan may come before the tokenizer or the data; `tandem check` reports those
        else:
            sources = prompts.by_source.values()
            measured = [prompt for own in sources for prompt in own[:: math.ceil(len(own) / PROMPTS_MEASURED)]]
            longest = max(len(prompt.ids) for prompt in measured)
            return longest, f"the longest of {len(measured)} in the data", any(prompt.images for prompt in measured)
    if limit and data.max_prompt_tokens:
        return limit, "data.max_prompt_tokens", False
    return min(ASSUMED_PROMPT_TOKENS, limit or ASSUMED_PROMPT_TOKENS), "assumed; set data.max_prompt_tokens", False
