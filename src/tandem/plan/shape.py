"""The sizes that decide a run's memory, from the model's config and a few prompts."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from tandem.config.locations import check_model
from tandem.config.schema import Config, LoraConfig
from tandem.config.sources import locations
from tandem.data import Encoder, MixedPrompts, open_mix, prompt_limit
from tandem.data.chat_file import with_chat_template
from tandem.errors import InputError
from tandem.model import loading

ASSUMED_PROMPT_TOKENS = 512
PROMPTS_MEASURED = 256


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model and of its prompts."""

    architecture: Any
    parameters: int
    undivided: int  # of them, those that tensor parallelism leaves whole: norms, biases and experts
    has_experts: bool
    ends: int  # those of the embedding and the head, once if they are tied
    linears: list[tuple[str, int, int]]  # the name, inputs and outputs of each but the head
    layers: int
    hidden: int
    query: int  # the width of all heads together
    key: int
    intermediate: int  # as far as one token uses it
    vocabulary: int
    prompt_tokens: int  # the longest
    prompt_basis: str

    def adapted(self, lora: LoraConfig) -> list[tuple[str, int, int]]:
        """List the linear layers that get adapters."""
        endings = tuple(f".{target}" for target in lora.target_modules or ())
        return [linear for linear in self.linears if not endings or f".{linear[0]}".endswith(endings)]


def read_shape(config: Config) -> ModelShape:
    """Measure the model on the meta device, and a few of the prompts. It loads no weights."""
    check_model("model.name", config.model.name, config.model.revision)
    architecture = loading.load_architecture(config.model)
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(architecture, trust_remote_code=False)
    except ValueError:
        raise InputError(f"model.name: {config.model.name} is not a causal language model. Choose one.") from None
    text = model.config.get_text_config()
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    vocabulary, hidden = head.weight.shape
    heads = getattr(text, "num_attention_heads", None) or 1
    head_size = getattr(text, "head_dim", None) or hidden // heads
    mlp = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None) or 4 * hidden
    return ModelShape(
        architecture,
        sum(parameter.numel() for parameter in model.parameters()),
        sum(parameter.numel() for parameter in model.parameters() if parameter.ndim != 2),
        bool(getattr(text, "num_experts_per_tok", None)),
        sum(weight.numel() for weight in {embedding.weight, head.weight}),
        [
            (name, *(module.weight.shape if isinstance(module, Conv1D) else module.weight.shape[::-1]))
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module is not head
        ],
        text.num_hidden_layers,
        hidden,
        heads * head_size,
        (getattr(text, "num_key_value_heads", None) or heads) * head_size,
        (max(mlp) if isinstance(mlp, list) else mlp) * (getattr(text, "num_experts_per_tok", None) or 1),
        vocabulary,
        *_longest_prompt(config, config.generator.usable_context(loading.context_length(architecture))),
    )


def _longest_prompt(config: Config, context: int | None) -> tuple[int, str]:
    data = config.data
    limit = prompt_limit(config, context)
    if data.train and all(Path(source).exists() for source in locations(data.train)):  # none needs a download
        try:
            encoder = Encoder(with_chat_template(loading.load_tokenizer(config.model), data), data)
            prompts = MixedPrompts(open_mix(data.train, data, "train"), encoder, limit)
        except InputError:
            pass  # a plan may come before the tokenizer or the data; `tandem check` reports those
        else:
            sources = prompts.by_source.values()
            measured = [prompt for own in sources for prompt in own[:: math.ceil(len(own) / PROMPTS_MEASURED)]]
            return max(len(prompt.ids) for prompt in measured), f"the longest of {len(measured)} in the data"
    if limit and data.max_prompt_tokens:
        return limit, "data.max_prompt_tokens"
    return min(ASSUMED_PROMPT_TOKENS, limit or ASSUMED_PROMPT_TOKENS), "assumed; set data.max_prompt_tokens"
