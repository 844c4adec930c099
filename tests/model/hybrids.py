"""The options of tiny models with recurrent layers, sinks or shared keys."""

DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
MAMBA2 = {"mamba_n_heads": 6, "mamba_d_state": 16, "mamba_chunk_size": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 11, "vocab_size_per_layer_input": 53}

RECURRENT = {
    "qwen3.5": ("qwen3_5_text", DELTA),
    "qwen3.5 with experts": ("qwen3_5_moe_text", DELTA | EXPERTS | {"num_experts": 4}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "conv_bias": True}),
    "nemotron-h": (
        "nemotron_h",
        EXPERTS | {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "head_dim": 8, "n_groups": 2}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "chunk_size": 8}
        | {"moe_shared_expert_intermediate_size": 24},
    ),
    "granite 4 h": (
        "granitemoehybrid", MAMBA2 | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 40}
    ),
    "falcon-h1": ("falcon_h1", MAMBA2 | {"head_dim": 8, "mamba_d_ssm": 96}),
    "mamba-2 alone": ("mamba2", {"num_heads": 6, "head_dim": 16, "n_groups": 1, "state_size": 16, "chunk_size": 8}),
}  # fmt: skip
OTHERS = {
    "attention sinks": (
        "gpt_oss", {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 11}
    ),
    "shared keys": (
        "gemma4_text",
        GEMMA4 | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8},
    ),
    "gemma 4 with experts": (
        "gemma4_text",
        GEMMA4 | {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    ),
}  # fmt: skip
HYBRIDS = RECURRENT | OTHERS
