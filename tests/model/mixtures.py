"""Tiny mixtures of experts, by model type."""

import torch

from tandem.config.model import LoraConfig
from tandem.model import lora

CHOICES = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "n_shared_experts": 1, "first_k_dense_replace": 0}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
LATENT |= {"num_key_value_heads": 6}

MIXTURES = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "router_jitter_noise": 0.5},
    "qwen3_moe": CHOICES | {"num_experts": 5, "num_experts_per_tok": 3, "norm_topk_prob": True},
    "phimoe": {"num_local_experts": 4},
    "qwen2_moe": CHOICES | {"num_experts": 4, "shared_expert_intermediate_size": 40},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoeshared": {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 40},
    "glm4_moe": CHOICES | GROUPED | {"head_dim": 16, "routed_scaling_factor": 2.5},
    "deepseek_v3": CHOICES | GROUPED | LATENT,
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 24},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2, "head_dim": 16},
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "aria_text": {"moe_num_experts": 4, "moe_topk": 2},
}


def with_trained_adapters(model, **settings):
    """The default targets include the router and the experts. New adapters add zero, which would hide any fault."""
    model = lora.add_adapters(model, lora.peft_config(LoraConfig(rank=2, **settings)), seed=0)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.1, generator=generator)
    return model
