"""The random models of `gpu_check.py`, and prompts for them.

A random model would never end a sample, and no two engines would draw the same lengths from one that did. So these
models count down: each token stands for a number, and is followed by any token that stands for one less. Zero ends
the sample, so a prompt's last token sets the length of its samples, in every engine.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch

PAD = 0
END = 1
SURE_LOGIT = 28.0  # of the tokens that may follow; the others are near 0
EMBEDDING_SCALE = 4.0  # enough for a token's number to outweigh what the layers add to it
FILE_BYTES = 2**31

KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
KEYS += ("num_key_value_heads", "head_dim")
TINY = (64, 64, 48, 1, 2, 1, 16)
SHAPES = {
    "0.6B": ("qwen3", (151936, 1024, 3072, 28, 16, 8, 128)),  # Qwen3-0.6B's
    "7B": ("llama", (152064, 3584, 18944, 28, 28, 4, 128)),  # Qwen2.5-7B's; its own type would replace the tokenizer
    "experts": ("qwen3_moe", (151936, 1024, 3072, 12, 16, 8, 128)),
    "hybrid": ("qwen3_5_text", (248320, 1024, 3584, 24, 8, 2, 256)),  # about Qwen3.5-0.8B's
}


def architecture(name: str, tiny: bool, **settings: Any) -> Any:
    import transformers

    model_type, sizes = SHAPES[name]
    if name == "experts":
        experts = (4, 2, 16) if tiny else (32, 8, 512)
        settings |= dict(zip(("num_experts", "num_experts_per_tok", "moe_intermediate_size"), experts, strict=True))
    settings |= dict(zip(KEYS, TINY if tiny else sizes, strict=True))
    if name == "hybrid":
        heads, size = (1, 16) if tiny else (16, 128)
        settings |= {"linear_num_key_heads": heads, "linear_num_value_heads": heads}
        settings |= {"linear_key_head_dim": size, "linear_value_head_dim": size}
        settings |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]} if tiny else {}
    return transformers.AutoConfig.for_model(
        model_type, dtype="bfloat16", pad_token_id=PAD, eos_token_id=END, max_position_embeddings=8192, **settings
    )


def token_for(length: int) -> int:
    """The last token of a prompt whose samples have so many tokens, the end included."""
    return END + length


def write_plain_model(folder: Path, config: Any) -> None:
    """As `transformers` initialises it. Its samples run to their limit."""
    import transformers

    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    _write_tokenizer(folder, config.vocab_size)


def write_countdown_model(folder: Path, config: Any, longest: int) -> None:
    """A file at a time, so that a 7B model is never whole in memory. It counts down from any number to `longest`."""
    import transformers
    from safetensors.torch import save_file

    config.tie_word_embeddings = False
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(skeleton).__name__]
    config.save_pretrained(folder)
    _write_tokenizer(folder, config.vocab_size)
    groups: list[dict[str, torch.Size]] = [{}]
    for name, weight in skeleton.named_parameters():
        if 2 * sum(map(math.prod, groups[-1].values())) > FILE_BYTES:
            groups.append({})
        groups[-1][name] = weight.shape

    torch.manual_seed(0)
    files = {}
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        numbers = (torch.arange(config.vocab_size) - END - 1) % longest + 1
        numbers[END] = 0
        codes = torch.randn(longest + 2, config.hidden_size).sign()
        for index, shapes in enumerate(groups, 1):
            file = f"model-{index:05d}-of-{len(groups):05d}.safetensors"
            weights = {
                name: _weight(name, shape, config, numbers, codes).bfloat16().cpu() for name, shape in shapes.items()
            }
            save_file(weights, folder / file, {"format": "pt"})
            files |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _weight(name: str, shape: torch.Size, config: Any, numbers: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    if len(shape) == 1:
        adds_one = config.model_type == "qwen3_5_text" and "linear_attn.norm" not in name  # as most of its norms do
        return torch.zeros(shape) if name.endswith("bias") or adds_one else torch.ones(shape)
    weight = torch.randn(shape).mul_(0.02)
    if "embed_tokens" in name:
        return weight.add_(codes[numbers], alpha=EMBEDDING_SCALE)
    if "lm_head" in name:  # a token is likely after the code of the number above its own
        weight.add_(codes[numbers + 1], alpha=SURE_LOGIT / config.hidden_size)
        weight[PAD] = 0
    elif "o_proj" in name or "out_proj" in name or "down_proj" in name:
        weight /= math.sqrt(2 * config.num_hidden_layers)
    return weight


def text_of(ids: list[int]) -> str:
    """The text that the models' tokenizer turns into these tokens."""
    return " ".join(f"<{token}>" for token in ids)


def _write_tokenizer(folder: Path, size: int) -> None:
    import tokenizers
    import transformers

    vocabulary = {text_of([token]): token for token in range(size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, text_of([PAD])))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": text_of([PAD]), "eos_token": text_of([END])}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    probe = [2, size // 2, size - 1]
    assert transformers.AutoTokenizer.from_pretrained(folder).encode(text_of(probe)) == probe, "prompts would change"
