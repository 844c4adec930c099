"""Tiny checkpoints in the forms in which models are published. Each function fills a folder and returns it."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import save_tiny_model, tiny_model, tiny_tokenizer

WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}


def read_json(file):
    return json.loads(file.read_text())


def edit_json(file, without=(), **changes):
    kept = {key: value for key, value in read_json(file).items() if key not in without}
    file.write_text(json.dumps(kept | changes))


def edit_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def multimodal(folder):
    """A Qwen3.5 with experts, a vision tower, and a layer that transformers does not load."""
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    options = {"head_dim": 32, "layer_types": ["full_attention"] * 2, "shared_expert_intermediate_size": 16}
    text = tiny_model("qwen3_5_moe_text", **experts, **options).config
    tower = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 48}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=tower | {"num_position_embeddings": 4})
    transformers.Qwen3_5MoeForConditionalGeneration(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    edit_weights(folder, lambda weights: weights.update({"mtp.fc.weight": torch.randn(48, 96)}))
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    return folder


def fp8(folder, model_type="qwen3", block=(16, 32), **options):
    """Without a `block`, each matrix has one scale."""

    def quantize(weights):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            grid = [-(-size // step) for size, step in zip(weights[name].shape, block, strict=True)] if block else []
            weights[name] = (weights[name] * 100).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = 0.005 + torch.rand(grid) / 100

    edit_weights(save_tiny_model(folder, model_type, **WIDE | options), quantize)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=settings)
    return folder


def mxfp4(folder):
    def quantize(weights):
        for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(119, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)

    edit_weights(save_tiny_model(folder, "gpt_oss", num_local_experts=3, num_experts_per_tok=2, **WIDE), quantize)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def without_end_of_turn(folder):
    """A base model: its chat template ends a turn with </s>, but its own files stop only at <pad>."""
    save_tiny_model(folder, eos_token_id=0)
    edit_json(folder / "tokenizer_config.json", eos_token="<pad>", extra_special_tokens=["</s>"])
    return folder
