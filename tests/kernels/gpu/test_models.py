"""Whole models on the code that a GPU would run: the start-up check, generation, training and `make gpu-check`."""

import copy
import logging
import math
import sys
import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tandem.kernels
from tandem.config.model import LoraConfig
from tandem.engine import burst
from tandem.engine.decoder import Decoder
from tandem.engine.driver import LocalGenerator
from tandem.engine.engine import Engine
from tandem.errors import InputError, TandemError
from tandem.kernels import flash, gpu, graphs, stock
from tandem.kernels.compact import stored
from tandem.kernels.graphs import Graphs, first_wait
from tandem.kernels.nf4 import NF4
from tandem.model import selfcheck, trials
from tandem.model.base import with_lora
from tandem.model.build import start_policy
from tandem.model.fixed_inputs import FixedInputs
from tandem.model.rounding import RoundedWeights
from tandem.model.sharding.placeholders import copy_modules
from tandem.types import Request, Sampling, Tokens, flatten
from tests import support
from tests.images import families
from tests.images.test_families import opened
from tests.kernels.gpu.simulation import Recording
from tests.model.hybrids import HYBRIDS
from tests.support import engine_of, gradient_of, largest_gap, policy_of, random_trees, relative_error, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("simulated_gpu")]

SMALLEST = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALLEST |= {"num_key_value_heads": 1, "head_dim": 16}
GEMMA2 = {"sliding_window": 4, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
DELTA = HYBRIDS["qwen3.5"][1] | {"num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
MAMBA2 = HYBRIDS["nemotron-h"][1] | {"hybrid_override_pattern": "M*", "num_hidden_layers": 2, "mamba_num_heads": 2}
SHARED_KEYS = HYBRIDS["shared keys"][1] | {"num_hidden_layers": 2, "num_kv_shared_layers": 1}
SHARED_KEYS |= {"layer_types": ["full_attention"] * 2}
PASSED = set()


@pytest.fixture(autouse=True)
def _less_to_interpret(monkeypatch):
    monkeypatch.setattr(trials, "DEVICE_PROMPT", 7)
    monkeypatch.setattr(trials, "GRAPH_SLOTS", 2)
    monkeypatch.setattr(trials, "MANY_SLOTS", 2)
    monkeypatch.setattr(sys.modules["tandem.kernels.gpu.attention"], "ENOUGH_PROGRAMS", 1)
    monkeypatch.setattr(sys.modules["tandem.kernels.gpu.attention"], "SPLIT_PROGRAMS", 1)
    monkeypatch.setattr("tandem.engine.decoder.FEWEST_SLOTS", 2)
    monkeypatch.setattr(burst, "BURST_STEPS", 3)
    monkeypatch.setattr(burst, "OVERRUN", 1)
    monkeypatch.setattr("tandem.engine.decoder.BurstDecoder.LOOKAHEAD", 6)
    monkeypatch.setattr("tandem.model.fixed_inputs.SHORTEST_BUCKET", 32)


@pytest.fixture
def _each_trial_once(monkeypatch):
    """The start-up check takes much of the interpreter's time, so a model that has passed it is not tried again."""

    def once(trial):
        def unless_passed(policy, *arguments):
            key = (trial, repr(policy.backend), repr(policy.model))
            if key not in PASSED:
                trial(policy, *arguments)
                PASSED.add(key)

        return unless_passed

    for name in ("check_against_transformers", "check_on_device"):
        monkeypatch.setattr(selfcheck, name, once(getattr(selfcheck, name)))


def generate(policy, requests, engine=None):
    return support.generate(engine or engine_of(policy), requests)


def gap(policy, groups):
    return largest_gap(policy, groups, 1.0, 1000)


@pytest.mark.parametrize(
    "extra", [{}, {"lora__rank": 2, "trainer__activation_checkpointing": True}], ids=["full", "lora"]
)
def test_two_steps_of_training_in_bfloat16_have_no_gap(tmp_path, extra):
    project, replays = support.write_project(tmp_path, "qwen3", **SMALLEST), Recording.replays
    sizes = {"rollout__prompts_per_step": 2, "rollout__group_size": 2, "rollout__max_new_tokens": 5, "run__steps": 2}
    rewards = {"rewards": lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]}
    result = support.train(project, python=rewards, model__dtype="bfloat16", model__kernels="exact", **sizes, **extra)
    lines = support.steps(result)
    assert [line["logprob_gap/max"] for line in lines] == [0.0, 0.0]
    assert Recording.replays > replays + trials.SAMPLE_TOKENS  # more than the start-up check's
    assert all(line["grad_norm"] > 0 and line["logprob_gap/tokens"] > 8 for line in lines)


@pytest.mark.parametrize(
    ("model_type", "options", "dtype", "kernels", "tolerance"),
    [
        ("gemma2", GEMMA2, "float32", gpu, 1e-5),
        ("gpt2", {"head_dim": None}, "bfloat16", gpu, 0.03),
        ("mistral", {"sliding_window": 4}, "bfloat16", flash, 0.03),
        ("qwen3_5_text", DELTA, "float32", gpu, 1e-5),
        ("qwen3_5_text", DELTA, "bfloat16", gpu, None),
        ("qwen3_5_text", DELTA, "bfloat16", flash, None),
        ("nemotron_h", MAMBA2, "bfloat16", gpu, 0.03),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 4}, "float32", gpu, 1e-5),
        ("gemma4_text", SHARED_KEYS, "float32", gpu, 1e-5),
    ],
)
def test_a_model_matches_transformers_and_its_own_generator(model_type, options, dtype, kernels, tolerance):
    model = tiny_model(model_type, **{key: value for key, value in (SMALLEST | options).items() if value})
    plain, policy = copy.deepcopy(model), policy_of(model, dtype=dtype, kernels="auto" if kernels.EXACT else "stock")
    assert policy.backend.kernels is kernels
    groups = random_trees(0, [(7, [5, 1, 3]), (1, [4])])
    groups[0][0].prompt.ids[4:] = [9, 0, 9]  # the padding token's embedding gets no gradient, and a repeated one two
    expected, logprobs = torch.cat(support.padded_logprobs(plain, groups, 0.7)), policy.logprobs(groups, 0.7)
    torch.autograd.backward([expected.sum(), logprobs.sum()])
    if tolerance is None:  # it is more sensitive to rounding, so the measure is that of transformers itself
        rounded = copy.deepcopy(plain)
        rounded.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            total = torch.cat(support.padded_logprobs(rounded, groups, 0.7)).sum()
        total.backward()
        tolerance = 2 * relative_error(gradient_of(rounded), gradient_of(plain))
    assert relative_error(logprobs.detach(), expected.detach()) < tolerance
    assert relative_error(gradient_of(model), gradient_of(plain)) < tolerance

    replays = Recording.replays
    generated = generate(
        policy, [Request(Tokens([5, 6, 7]), 2, 0, Sampling(7)), Request(Tokens([8]), 1, 1, Sampling(3))]
    )
    assert gap(policy, generated) <= (0 if kernels.EXACT else 0.05) and Recording.replays > replays


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_base_in_fewer_bits_has_no_gap_and_the_gradient_of_transformers(tmp_path, quantize):
    tiny_model("qwen2", **SMALLEST | {"hidden_size": 64, "intermediate_size": 64}).bfloat16().save_pretrained(tmp_path)
    model = {"name": str(tmp_path), "dtype": "bfloat16", "kernels": "exact", "quantize": quantize}
    policy = start_policy(tandem.load_config({"model": model, "lora": {"rank": 2}}))
    for weight in policy.model.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.1)
    plain = copy_modules(policy.model, lambda _, weight: torch.nn.Parameter(weight.clone(), weight.requires_grad))
    assert gap(policy, generate(policy, [Request(Tokens([5, 6, 7]), 2, 0, Sampling(5))])) == 0

    groups = random_trees(0, [(7, [5, 1, 3])])
    with policy.rounded.training():
        policy.logprobs(groups, 0.7).sum().backward()
    torch.cat(support.padded_logprobs(plain, groups, 0.7)).sum().backward()
    assert relative_error(gradient_of(policy.model), gradient_of(plain)) < 0.03
    kept = stored(policy.model.get_decoder().layers[0].mlp.down_proj.weight)
    assert isinstance(kept, NF4) if quantize else kept.dtype == torch.bfloat16


@pytest.mark.parametrize("family", [families.gemma3, families.qwen3_vl])
def test_a_prompt_with_an_image_has_no_gap(tmp_path, monkeypatch, family):
    """In one, an image's tokens see each other beyond a window. In the other, rotary positions fall behind."""
    for trial in ("check_against_transformers", "check_on_device"):  # they have no image
        monkeypatch.setattr(selfcheck, trial, lambda *_: None)
    policy, prompts = opened(family(tmp_path))
    turns = generate(policy, [Request(prompts[0], 2, 0, Sampling(4))], engine_of(policy, stop_ids=()))
    assert policy.backend.kernels is gpu and gap(policy, turns) == 0


@pytest.mark.usefixtures("_each_trial_once")
def test_bursts_give_the_samples_of_single_steps():
    policy = policy_of(tiny_model("llama", **SMALLEST), kernels="exact")
    requests = [
        Request(Tokens([5, 6, 7]), 3, 0, Sampling(8)),
        Request(Tokens([8]), 1, 1, Sampling(2, temperature=0.0)),
        Request(Tokens([9, 9]), 2, 2, Sampling(5, 1.3, top_k=9)),
        Request(Tokens([7, 8]), 1, 3, Sampling(9, 0.3, min_p=0.3, repetition_penalty=0.2)),
        Request(Tokens([9]), 1, 4, Sampling(9, 0.0, repetition_penalty=50.0)),
    ]
    bursts = engine_of(policy, stop_ids=range(2, 9), max_batch_size=3)
    expected = flatten(generate(policy, requests, Engine(policy, bursts.stops, bursts.config, Decoder(policy))))
    found = flatten(generate(policy, requests, bursts))
    assert [vars(sample) for sample in found] == [vars(sample) for sample in expected]
    assert {sample.finish_reason for sample in found} == {"stop", "length"}


@pytest.mark.parametrize("kernels", ["exact", "stock"])
@pytest.mark.usefixtures("_each_trial_once")
def test_bursts_cross_pages_and_survive_preemption(kernels, monkeypatch):
    for name, value in {"KEY_SEGMENT": 64, "SPLIT_PROGRAMS": 4}.items():  # two slots split their keys, and four do not
        monkeypatch.setattr(sys.modules["tandem.kernels.gpu.attention"], name, value)
    policy = policy_of(tiny_model("llama", **SMALLEST), dtype="bfloat16", kernels=kernels)
    prompt = [4 + index % 40 for index in range(58)]
    requests = [Request(Tokens(prompt), 2, 0, Sampling(9)), Request(Tokens([*prompt, *[9] * 7]), 1, 1, Sampling(2))]
    roomy = engine_of(policy, stop_ids=())
    tight = engine_of(policy, stop_ids=(), cache_gb=(3 * 64 + 1) * roomy.decoder.row_bytes / 2**30)
    groups = generate(policy, requests, tight)
    assert tight.take_counts().preemptions and gap(policy, groups) <= (0 if kernels == "exact" else 0.05)


@pytest.mark.usefixtures("_each_trial_once")
def test_graphs_that_are_kept_read_the_new_weights(monkeypatch):
    model = tiny_model("llama", **SMALLEST)
    policy = policy_of(model, dtype="bfloat16", kernels="exact")
    generator = LocalGenerator(engine_of(policy, stop_ids=()))
    captures = []
    capture = Graphs.run_and_capture
    monkeypatch.setattr(Graphs, "run_and_capture", lambda *a: captures.append(1) or capture(*a))

    def captures_in_step(version, spare_bytes):
        monkeypatch.setattr(graphs, "spare_bytes", lambda: spare_bytes)
        captures.clear()
        generator.sleep()
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(0.1 * torch.randn_like(weight))
        generator.publish(version)
        assert gap(policy, generate(policy, [Request(Tokens([5, 6]), 1, 0, Sampling(3))], generator)) == 0
        return len(captures)

    with closing(generator):
        # Nothing is kept through the first update, whose memory is not known.
        assert [captures_in_step(version, math.inf) for version in (7, 8, 9)] == [1, 1, 0]
        model.model.norm.weight = torch.nn.Parameter(2 * model.model.norm.weight)  # at another address
        assert [captures_in_step(10, math.inf), captures_in_step(11, 1000)] == [1, 1]


def test_a_model_that_waits_for_the_device_decodes_without_graphs(caplog):
    model = tiny_model("llama", **SMALLEST)
    policy = policy_of(model, dtype="bfloat16", kernels="stock")
    replays = Recording.replays
    model.model.norm.register_forward_hook(lambda _, __, output: output if output.isfinite().all() else None)
    with caplog.at_level(logging.WARNING, "tandem"):
        engine = engine_of(policy)
        for _ in range(2):
            assert gap(policy, generate(policy, [Request(Tokens([5, 6]), 2, 0, Sampling(5))], engine)) < 0.05
    assert caplog.text.count("without CUDA graphs") == 1 and Recording.replays == replays


@torch.inference_mode()
def test_every_kind_of_wait_is_seen():
    x, cpu = torch.arange(4.0), torch.device("cpu")
    waits = [
        lambda: bool(x[0]),
        lambda: x[x > 1],
        lambda: torch.where(x > 1),
        lambda: torch.tensor([1]),
        lambda: x.to("meta"),
    ]
    assert all(first_wait(step, cpu) for step in [*waits, lambda: x.equal(x)])
    assert first_wait(lambda: x[x.long()].where(x > 1, 0.0).softmax(0), cpu) is None


def test_a_wait_that_only_cuda_reports_is_seen(monkeypatch):
    modes, cuda = [0], torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    assert first_wait(lambda: warnings.warn("called a synchronizing CUDA operation", stacklevel=1), cuda)
    assert (
        first_wait(lambda: warnings.warn("it does not yet detect all synchronizing operations", stacklevel=1), cuda)
        is None
    )
    assert modes == [0, "warn", 0, "warn", 0]


def varying_with_the_batch(x, weight, bias, linear=gpu.linear):
    y = linear(x, weight, bias)
    return y * 1.01 if y.dtype == torch.bfloat16 and x[..., 0].numel() == trials.GRAPH_SLOTS else y


def with_a_wrong_gradient(x, weight, bias, linear=gpu.linear):
    return linear(x + (x - x.detach()), weight, bias)


def with_a_wrong_weight_gradient(x, weight, bias, linear=gpu.linear):
    return linear(x, weight + (weight - weight.detach()), bias)


def failing_to_compile(*_):
    raise NotImplementedError("no such instruction")


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (varying_with_the_batch, "different bits"),
        (with_a_wrong_gradient, "its gradients"),
        (with_a_wrong_weight_gradient, "its matrices' gradients"),
        (failing_to_compile, "instruction"),
    ],
)
def test_kernels_that_fail_on_this_device_are_left_with_the_reason(broken, reason, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "linear", broken)
    with caplog.at_level(logging.WARNING, "tandem"):
        assert policy_of(tiny_model("llama", **SMALLEST), dtype="bfloat16").backend.kernels is flash
    assert reason in caplog.text


def with_mixed_up_slots(patch):
    load = FixedInputs.load

    def mixed_up(inputs, *arguments):
        places = load(inputs, *arguments)
        inputs.places[1] = inputs.places[0]
        return places

    patch.setattr(FixedInputs, "load", mixed_up)


def with_a_wrong_unfiltered_draw(patch, sample=gpu.sample):
    def mirrored(logits, transform, draws):
        return sample(logits, transform, draws if draws.filtered else replace(draws, uniform=1 - draws.uniform))

    patch.setattr(gpu, "sample", mirrored)


def with_a_wrong_second_product(patch, linear=gpu.linear):
    def negated(x, weight, bias):
        y = linear(x, weight, bias)
        return -y if weight.shape[1] == 2 and y.dtype == torch.bfloat16 else y

    patch.setattr(gpu, "linear", negated)


def with_a_fault_among_many_slots(patch):
    def off(query, *rest, attention=gpu.attention):
        return attention(query * 2 if query.shape[1] == trials.MANY_SLOTS else query, *rest)

    patch.setattr(trials, "MANY_SLOTS", 3)
    patch.setattr(gpu, "attention", off)


def with_an_ignored_window(patch, attention=gpu.attention):
    patch.setattr(gpu, "attention", lambda q, k, v, spans, *rest: attention(q, k, v, spans.before_window, *rest))


def with_stale_rounded_copies(patch, refresh=RoundedWeights.refresh):
    patch.setattr(RoundedWeights, "refresh", lambda rounded: refresh(rounded) or rounded._copies[0][2].mul_(1.1))


@pytest.mark.parametrize(
    ("plant", "reason"),
    [
        (with_mixed_up_slots, "decoded logits"),
        (with_a_wrong_unfiltered_draw, "chose other tokens"),
        (with_a_wrong_second_product, "came out"),
        (with_a_fault_among_many_slots, "decoded logits|different bits"),
        (with_an_ignored_window, "its logits came out"),
        (with_stale_rounded_copies, "decoded logits|different bits"),
    ],
)
def test_a_planted_fault_is_found_at_start_up(plant, reason, monkeypatch):
    model = tiny_model("mistral", sliding_window=4096, **SMALLEST)
    if plant is with_a_wrong_second_product:
        model = with_lora(model, LoraConfig(rank=2), 0)
    monkeypatch.setattr(selfcheck, "check_against_transformers", lambda _: None)
    plant(monkeypatch)
    with pytest.raises(InputError, match=reason):
        policy_of(model, dtype="bfloat16", kernels="exact")
    assert not any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    assert model.config.sliding_window == 4096


def test_a_missing_compiler_is_named_and_does_not_cost_exactness_by_accident(monkeypatch):
    from triton.runtime.build import compile_module_from_src

    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(gpu, "linear", lambda *_: compile_module_from_src("#error", "launcher"))
    with pytest.raises(InputError, match="apt-get install gcc python3-dev"):
        policy_of(tiny_model("llama", **SMALLEST))


def test_a_graph_that_replays_stale_inputs_fails_the_start_up_check(monkeypatch, caplog):
    monkeypatch.setattr(trials.Graphs, "run_and_capture", lambda _, step: step() or (lambda: None))
    with caplog.at_level(logging.WARNING, "tandem"):
        assert policy_of(tiny_model("llama", **SMALLEST), dtype="bfloat16", kernels="stock").backend.kernels is stock
    assert "decoded logits" in caplog.text


def test_a_kernel_that_breaks_the_device_is_not_blamed_on_the_model(monkeypatch):
    model = tiny_model("llama", **SMALLEST)
    monkeypatch.setattr(gpu, "linear", failing_to_compile)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", failing_to_compile)
    with pytest.raises(TandemError, match=r'GPU cannot be used.*model\.kernels = "stock"'):
        policy_of(model)


def test_without_triton_it_says_so(monkeypatch):
    monkeypatch.delattr(tandem.kernels, "gpu")
    monkeypatch.setitem(sys.modules, "tandem.kernels.gpu", None)
    with pytest.raises(InputError, match=r"model\.kernels.*need Triton"):
        policy_of(tiny_model("llama", **SMALLEST), kernels="exact")


def test_what_flash_attention_cannot_do_runs_on_plain_operations(caplog):
    with caplog.at_level(logging.WARNING, "tandem"):
        backend = policy_of(tiny_model("gemma2", **SMALLEST, **GEMMA2), dtype="bfloat16", kernels="stock").backend
    assert backend.kernels is stock and backend.packed and "soft cap" in caplog.text


def test_gpu_check_times_each_kernel_and_names_one_that_is_at_fault(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    import gpu_check
    from gpu_stages import KERNELS

    def varying(x, *rest, norm=gpu.norm):
        return norm(x + (len(x) == 1), *rest)

    monkeypatch.setattr(gpu, "norm", varying)
    monkeypatch.setattr(gpu, "gated", lambda gate, up, kind, gated=gpu.gated: gated(up, gate, kind))
    status = gpu_check.main(["--tiny", "--one-process", "--only", *KERNELS])
    table, _, report = capsys.readouterr().out.partition("For a bug report:")
    failures = [line.split(": ")[:2] for line in report.splitlines() if line.startswith("FAILED")]
    assert failures == [["FAILED normalization", "bits"], ["FAILED activation", "error"]], report
    assert status == 1 and "triton" in report and table.count("x cuBLAS") == 5 and "of the memory rate" in table


@pytest.mark.usefixtures("_each_trial_once")
def test_the_rehearsal_of_gpu_check(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    import gpu_check

    flags = ["--tiny", "--one-process", "--only"]  # other processes would not have the simulation
    monkeypatch.setattr(gpu_check.Workload, "dtype", "bfloat16")
    status, table = (
        gpu_check.main([*flags, "model", "exact", "stock", "TRL", "resume", "hybrid"]),
        capsys.readouterr().out,
    )
    assert status == 0, table
    for row in (
        "exact | gpu |",
        "stock | flash |",
        "| Gap, exact | 0 |",
        "| Gap, hybrid | 0 |",
        "1 + 1 | identical |",
        "| Time, TRL / exact |",
    ):
        assert row in table

    monkeypatch.setitem(gpu_check.STAGES, "resume", failing_to_compile)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert gpu_check.main([*flags, "resume", "server"]) == 1
    table = capsys.readouterr().out
    assert "FAILED resume: NotImplementedError('no such instruction') at test_models.py" in table.splitlines()[-1]
    assert "| server | needs uvicorn |  | skipped |" in table

    monkeypatch.setitem(sys.modules, "tomli_w", None)
    with pytest.raises(SystemExit):
        gpu_check.main(["--tiny"])
    assert "Install these first: tomli-w." in capsys.readouterr().err
