"""The published sizes of some models, as folders that hold a config and no weights."""

import json

from tandem.cli import main

KEYS = (
    "model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings",
)  # fmt: skip
SHAPES = {
    "smollm2-135m": ("llama", 30, 576, 1536, 9, 3, 64, 49152, True),
    "qwen3-0.6b": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True),
    "qwen3-1.7b": ("qwen3", 28, 2048, 6144, 16, 8, 128, 151936, True),
    "qwen3.5-4b": ("qwen3_5_text", 32, 2560, 9216, 16, 4, 256, 248320, True),
    "qwen2.5-1.5b": ("qwen2", 28, 1536, 8960, 12, 2, 128, 151936, True),
    "qwen2.5-7b": ("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, False),
    "llama-3.1-8b": ("llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
    "llama-3.1-70b": ("llama", 80, 8192, 28672, 64, 8, 128, 128256, False),
    "qwen3-30b-a3b": ("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, False),
    "granite-1b-a400m": ("granitemoe", 24, 1024, 512, 16, 8, 64, 49155, True),
}
EXPERTS = {
    "qwen3-30b-a3b": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "granite-1b-a400m": {"num_local_experts": 32, "num_experts_per_tok": 8},
}
PARAMETERS = {
    "smollm2-135m": 134_515_008,
    "qwen3-0.6b": 596_049_920,
    "qwen3.5-4b": 4_205_751_296,
    "qwen2.5-1.5b": 1_543_714_304,
    "qwen2.5-7b": 7_615_616_512,
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.1-70b": 70_553_706_496,
}


def shape_of_recipe(name):
    """The model of a recipe's file name, as in "gsm8k-qwen2.5-7b-nf4"."""
    return next(model for model in SHAPES if name.startswith(f"gsm8k-{model}"))


def save_shape(parent, model, **changes):
    (parent / model).mkdir(exist_ok=True)
    values = dict(zip(KEYS, SHAPES[model], strict=True), max_position_embeddings=8192)
    values |= EXPERTS.get(model, {}) | changes
    (parent / model / "config.json").write_text(json.dumps(values))
    return parent / model


def flags_of(overrides):
    return [f"--{key}={'none' if value is None else value}" for key, value in overrides.items()]


def plan_of(capsys, config, overrides):
    status = main(["plan", str(config), "--json", *flags_of(overrides)])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    return json.loads(printed.out)
