"""Each architecture against unmodified transformers: in training, in generation and in its gradient."""

import copy
import logging
from dataclasses import replace

import pytest
import torch
import transformers

from tandem.engine.decoder import Decoder
from tandem.errors import InputError
from tandem.kernels import LogitTransform, cpu, stock
from tandem.model.exact.rotary import RotaryTable
from tandem.model.loading import context_length
from tandem.model.policy import Backend, Policy
from tandem.model.reference import reference_for
from tandem.plan.shape import model_shape
from tandem.system.threads import threads
from tandem.types import Request, Sampling, Tokens
from tests.model.hybrids import HYBRIDS
from tests.model.mixtures import LATENT, MIXTURES
from tests.support import (
    engine_of,
    generate,
    gradient_of,
    largest_gap,
    padded_logprobs,
    policy_of,
    random_trees,
    relative_error,
    tiny_model,
)

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
    "original_max_position_embeddings": 64,
}
MIXED = ["sliding_attention", "full_attention"]

# Windows are longer than the start-up check's sequences, and shorter than these tests'.
EXACT = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "dynamic rope": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}, "max_position_embeddings": 64},
    ),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 20}),
    "mistral": ("mistral", {"sliding_window": 11}),
    "gemma": ("gemma", {"head_dim": 16}),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 16,
            "query_pre_attn_scalar": 4,
            "sliding_window": 11,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma3": ("gemma3_text", {"head_dim": 16, "sliding_window": 11, "layer_types": MIXED}),
    "phi": ("phi", {"resid_pdrop": 0.5}),
    "phi3": ("phi3", {"sliding_window": 11, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", {}),
    "granite": ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.3, "embedding_multiplier": 2.0}),
    "cohere": ("cohere", {"logit_scale": 0.3}),
    "olmo2": ("olmo2", {}),
    "norms last": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 24, "ffn_dim": 72}),
    "mixtral": ("mixtral", MIXTURES["mixtral"] | {"sliding_window": 11, "output_router_logits": True}),
    "qwen3_moe": ("qwen3_moe", MIXTURES["qwen3_moe"] | {"output_router_logits": True}),
    "window in the mask alone": ("phimoe", MIXTURES["phimoe"] | {"sliding_window": 11}),
    **HYBRIDS,
}
STOCK = {"unknown activation": ("mixtral", MIXTURES["mixtral"] | {"hidden_act": "mish"})}
UNPACKED = {
    "mamba": ("mamba", {}),
    "alibi": ("bloom", {}),
    "chunked attention": (
        "llama4_text",
        {"head_dim": 16, "intermediate_size_mlp": 72, "num_local_experts": 2, "attention_chunk_size": 11},
    ),
}
ALL = EXACT | STOCK | UNPACKED
SHAPES = [(17, [9, 1, 21]), (1, [14, 2]), (6, [13])]


@pytest.fixture(scope="module", params=ALL)
def case(request):
    model_type, options = ALL[request.param]
    model = tiny_model(model_type, **options)
    return request.param, copy.deepcopy(model), policy_of(model)


def test_it_runs_in_the_best_way_that_is_right(case):
    name, _, policy = case
    assert (policy.backend.kernels.EXACT, policy.backend.packed) == (name in EXACT, name not in UNPACKED)


def test_log_probabilities_and_gradient_match_transformers(case):
    _, plain, policy = case
    groups = random_trees(0, SHAPES)
    expected = torch.cat(padded_logprobs(plain, groups, 0.7))
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    expected.backward(weights)

    gradients = []
    for count in (1, 5):
        policy.model.train().zero_grad()  # dropout must be off all the same
        with threads(count):
            logprobs = policy.logprobs(groups, 0.7)
            logprobs.backward(weights)
        gradients.append(gradient_of(policy.model))
        assert (logprobs - expected).abs().max() < 1e-4
        assert relative_error(gradients[-1], gradient_of(plain)) < 1e-5
    assert torch.equal(*gradients) or not policy.backend.kernels.EXACT


def test_the_generator_agrees_with_the_trainer(case):
    name, _, policy = case
    prompts = [tree[0].prompt for tree in random_trees(1, SHAPES)]
    requests = [Request(prompt, 3, seed, Sampling(24, 1.3, top_k=20)) for seed, prompt in enumerate(prompts)]
    generated = generate(engine_of(policy, stop_ids=(2, 9, 30), max_batch_size=4), requests)
    gap = largest_gap(policy, generated, 1.3, 40)
    assert gap == 0.0 if name in EXACT else gap < 1e-4
    assert len({len(turn.ids) for turns in generated for turn in turns}) > 1


@pytest.mark.parametrize("name", EXACT)
def test_decode_steps_are_replayed_and_rotations_fused(name, monkeypatch):
    policy, passes, rotations, rotate = policy_of(tiny_model(EXACT[name][0], **EXACT[name][1])), [], [], cpu.rotate
    monkeypatch.setattr(cpu, "rotate", lambda *inputs: rotations.append(1) or rotate(*inputs))
    with policy.model.register_forward_pre_hook(lambda *_: passes.append(1)):
        generate(engine_of(policy, stop_ids=()), [Request(Tokens([5, 6]), 2, 0, Sampling(20))])
    assert len(passes) == 4  # to size the cache, for the prompt, as usual, and to record
    assert bool(rotations) == (name not in ("gpt2", "gpt_neox", "cohere", "norms last")) or name in HYBRIDS


@torch.no_grad()
def test_siblings_cannot_see_each_other(case):
    name, _, policy = case
    (group,), (other,) = random_trees(2, [(5, [12, 12])]), random_trees(3, [(5, [12])])
    beside_one = policy.logprobs([group], 1.0)[12:]
    beside_another = policy.logprobs([[replace(other[0], prompt=group[0].prompt), group[1]]], 1.0)[12:]
    assert (beside_one - beside_another).abs().max() <= (0 if name in EXACT else 1e-5)


@pytest.mark.parametrize("name", ["gemma2", "qwen2", "gpt2", "qwen3.5", "nemotron-h", "attention sinks"])
def test_stock_kernels_on_request(name):
    model, groups = tiny_model(EXACT[name][0], **EXACT[name][1]), random_trees(0, [*SHAPES, (300, [5, 7])])
    policy = policy_of(model, kernels="stock")
    assert policy.backend.packed and not policy.backend.kernels.EXACT
    assert (policy.logprobs(groups, 0.7) - torch.cat(padded_logprobs(model, groups, 0.7))).abs().max() < 1e-4


def test_a_fallback_is_announced_once_and_refused_where_exact_was_asked_for(caplog):
    model = tiny_model("mixtral", **STOCK["unknown activation"][1])
    with caplog.at_level(logging.WARNING, "tandem"):
        reference_for(policy_of(model))
    (notice,) = (record.message for record in caplog.records if record.name.startswith("tandem"))
    assert "stock operations" in notice and "Mish" in notice
    with pytest.raises(InputError, match=r"model\.kernels.*Mish"):
        policy_of(model, kernels="exact")


def test_a_model_that_sees_the_future_is_refused_by_name():
    with pytest.raises(InputError, match=r"BertLMHeadModel.*must not see"):
        policy_of(tiny_model("bert"))


def test_a_model_that_does_something_unknown_to_its_logits_is_refused_by_name():
    model = tiny_model()
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits.abs()))
    with pytest.raises(InputError, match=r"LlamaForCausalLM.*logits"):
        policy_of(model)


def with_arithmetic_between_modules(function):
    model = tiny_model()

    class Mlp(type(model.model.layers[0].mlp)):
        def forward(self, x):
            return self.down_proj(function(self.gate_proj(x)) * self.up_proj(x))

    model.model.layers[1].mlp.__class__ = Mlp
    return model


@pytest.mark.parametrize("function", [torch.sigmoid, torch.nn.functional.silu, lambda x: x.mean(-1, keepdim=True)])
def test_arithmetic_between_modules_is_made_exact(function):
    model, trees = with_arithmetic_between_modules(function), random_trees(0, [(301, [7, 300])])
    policy = policy_of(model, kernels="exact")
    assert [kind.__name__ for kind in policy.backend.inexact].count("Mlp") == 1
    assert (policy.logprobs(trees, 0.7) - torch.cat(padded_logprobs(model, trees, 0.7))).abs().max() < 1e-4
    with threads(3):
        assert (
            largest_gap(policy, generate(engine_of(policy), [Request(trees[0][0].prompt, 5, 0, Sampling(9))]), 1, 999)
            == 0
        )


def test_unknown_arithmetic_between_modules_is_named():
    with pytest.raises(InputError, match="no exact kernel covers the `erf` in its Mlp"):
        policy_of(with_arithmetic_between_modules(torch.erf), kernels="exact")


def test_each_frequency_follows_its_own_axis_of_the_positions():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "partial_rotary_factor": 1.0}
    rotary = tiny_model("qwen3_5_text", **HYBRIDS["qwen3.5"][1], rope_parameters=rope).model.rotary_emb
    x, positions = torch.zeros(1), torch.randint(900, (3, 1, 40), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(RotaryTable(rotary, 1024)(x, positions), rotary(x, positions))


@pytest.mark.parametrize("name", [*HYBRIDS, "llama", "phi3"])
def test_the_plan_counts_the_cache_that_the_engine_has(name):
    wide = {"linear_key_head_dim": 16} if name.startswith("qwen3.5") else {}  # or the engine pads its states
    model = tiny_model(EXACT[name][0], **EXACT[name][1] | wide)
    shape, decoder = model_shape(model.config), Decoder(Policy(model, Backend(stock, True, LogitTransform())))
    assert (4 * shape.cached, 4 * shape.states) == (decoder.row_bytes, decoder.state_bytes)


def test_a_leak_that_no_flag_announces_is_found():
    def mix_in_the_previous_token(_, __, output):
        return output + 1e-7 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(mix_in_the_previous_token)
    assert not policy_of(model).backend.packed


def test_the_context_ends_where_rotations_would_depend_on_the_batch():
    assert context_length(tiny_model("phi3", **EXACT["phi3"][1]).config) == 64
    assert context_length(tiny_model("gpt2").config) == 1024
    assert context_length(transformers.MambaConfig()) is None


def test_positions_that_skip_padding_tokens_are_refused():
    with pytest.raises(InputError, match=r"RobertaForCausalLM.*decoded logits"):
        policy_of(tiny_model("roberta", is_decoder=True))


def test_sparse_attention_that_chooses_other_keys_when_it_decodes_is_refused(caplog):
    """With few index heads many scores are 0, and transformers breaks the ties by the length of the row."""
    options = LATENT | {"index_head_dim": 16, "index_topk": 12}
    assert not policy_of(tiny_model("deepseek_v32", index_n_heads=32, **options)).backend.packed
    assert "its " in caplog.text and "Error" not in caplog.text
    with pytest.raises(InputError, match=r"DeepseekV32ForCausalLM.*decoded logits"):
        policy_of(tiny_model("deepseek_v32", index_n_heads=2, **options))


@pytest.mark.parametrize("error", [StopIteration, AssertionError, ZeroDivisionError])
def test_any_error_in_a_trial_pass_is_an_answer(error):
    def fail(*_):
        raise error("surprise")

    model = tiny_model()
    model.model.norm.register_forward_hook(lambda *_: fail() if model.config._attn_implementation == "tandem" else None)
    assert not policy_of(model).backend.packed
    model.model.norm.register_forward_hook(fail)
    with pytest.raises(InputError, match=rf"LlamaForCausalLM.*{error.__name__}.*surprise"):
        policy_of(model)


def test_running_out_of_memory_is_not_blamed_on_the_model():
    def fail(*_):
        raise torch.OutOfMemoryError

    model = tiny_model()
    model.model.norm.register_forward_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        policy_of(model)


def test_a_vision_tower_that_text_never_reaches_does_not_count():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=tiny_model("gemma3_text", **EXACT["gemma3"][1]).config,
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model, groups = transformers.Gemma3ForConditionalGeneration(config), random_trees(0, SHAPES)
    policy = policy_of(model, kernels="exact")
    assert (policy.logprobs(groups, 0.7) - torch.cat(padded_logprobs(model, groups, 0.7))).abs().max() < 1e-4

    model.outside_the_decoder = torch.nn.Softsign()
    model.get_decoder().layers[0].mlp.register_forward_hook(lambda _, __, output: model.outside_the_decoder(output))
    with pytest.raises(InputError, match="no exact kernel covers the `softsign` in its Softsign"):
        policy_of(model, kernels="exact")
