"""Products in bfloat16 on the CPU. Both forms run on any processor: pairs then take plain instructions."""

import platform
import sys
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from llvmlite import binding, ir

from tandem.errors import InputError
from tandem.kernels.compact import compact, widened
from tandem.kernels.cpu import bfloat16, simd
from tandem.kernels.cpu.matmul import matmul
from tandem.system.threads import threads
from tandem.types import Request, Sampling, Tokens
from tests.kernels.formats import in_fewer_bits
from tests.kernels.test_cpu import randn, seeds
from tests.model.test_architectures import EXACT
from tests.model.test_hybrid_runs import SHORT, assert_no_gap, project_of
from tests.support import (
    engine_of,
    generate,
    largest_gap,
    padded_logprobs,
    policy_of,
    random_trees,
    slow,
    steps,
    tiny_model,
    train,
    weights,
)


@pytest.fixture(params=[False, slow(True)], ids=["rounded", "in pairs"], scope="module")
def form(request):
    with mock.patch.object(sys.modules[matmul.__module__], "USES_PAIRS", request.param):
        yield


def product(a, b, **options):
    return matmul(a, b, dtype=torch.bfloat16, **options)


def in_both_orders(matrix):
    return matrix, matrix.T.contiguous().T


@settings(max_examples=10)
@given(seeds, st.integers(1, 330), st.integers(1, 1200), st.integers(1, 400), st.integers(1, 3))
@example(0, 288, 4099, 37, 2)  # several slabs, and an odd depth
@example(0, 300, 1, 1, 3)
@example(0, 1, 2, 80_000, 1)  # several blocks
def test_a_product_is_that_of_the_rounded_values_however_they_are_stored(form, seed, rows, depth, columns, count):
    a, b = randn(seed, (rows, depth), (depth, columns))
    whole = product(a, b)
    expected = a.bfloat16().double() @ b.bfloat16().double()
    assert (whole - expected).norm() <= 5e-7 * (whole.numel() * depth) ** 0.5 + 5e-7 * expected.norm()
    with threads(count):
        for left in (*in_both_orders(a), a.bfloat16()):
            for right in (*in_both_orders(b), *in_both_orders(b.bfloat16())):
                assert torch.equal(product(left, right), whole)
                assert torch.equal(product(left[rows // 2 :][:9], right), whole[rows // 2 :][:9])
        assert torch.allclose(product(a, b, out=whole.clone(), add=True), 2 * whole, atol=1e-3)


@pytest.mark.parametrize("kind", [torch.float16, "nf4", "fp8", "mxfp4"])
@settings(max_examples=5)
@given(seeds, st.sampled_from([1, 9, 33, 300]), st.integers(1, 700), st.integers(1, 30))
def test_a_weight_in_other_bits_is_rounded_as_its_float32_values_are(form, kind, seed, rows, outputs, blocks):
    x, dy, weight = randn(seed, (rows, 64 * blocks), (rows, outputs), (outputs, 64 * blocks))
    narrow = in_fewer_bits(weight, kind)
    assert torch.equal(product(x, compact(narrow).T), product(x, widened(narrow).bfloat16().T))
    assert torch.equal(product(dy, compact(narrow)), product(dy, widened(narrow).bfloat16()))


def test_every_value_and_tie_is_rounded_as_pytorch_does(form):
    bits = (torch.arange(-(2**15), 2**15)[:, None] << 16) + torch.tensor([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = bits.int().view(torch.float32).view(1, -1)
    values = values.where(~(values.abs() < 2.0**-126), 0.0)  # the instruction takes smaller ones for zero
    found = product(torch.ones(1, 1), values)
    torch.testing.assert_close(found, values.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM may have no other target")
@pytest.mark.parametrize(("kind", "register"), [(simd.VECTOR, "zmm"), (simd.HALF_VECTOR, "ymm")])
def test_pairs_compile_to_one_instruction_for_a_processor_that_has_it(kind, register):
    function = ir.Function(ir.Module(), ir.FunctionType(kind, [kind] * 3), "pairs")
    builder = ir.IRBuilder(function.append_basic_block())
    sums, a, b = function.args
    builder.ret(bfloat16.emit_pair_fma(builder, a, b, sums, native=True))
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine("cooperlake")
    assembly = machine.emit_assembly(binding.parse_assembly(str(function.module)))
    assert f"vdpbf16ps %{register}2, %{register}1, %{register}0" in " ".join(assembly.split())


def test_the_start_up_check_finds_products_that_are_not_in_bfloat16(monkeypatch):
    monkeypatch.setattr("tandem.kernels.cpu.linear_layers.compute_type", lambda _: torch.float32)
    with pytest.raises(InputError, match="bfloat16 products came out"):
        policy_of(tiny_model(), dtype="bfloat16", kernels="exact")


def test_decoding_reads_16_bit_copies_that_follow_the_weights(monkeypatch):
    policy, read = policy_of(tiny_model(), dtype="bfloat16"), set()
    engine, request = engine_of(policy, stop_ids=()), Request(Tokens([5, 6]), 2, 0, Sampling(16))
    generate(engine, [request])
    policy.model.lm_head.weight.data.neg_()
    with monkeypatch.context() as patch:
        spy = lambda a, b, **options: read.add(b.dtype) or matmul(a, b, **options)  # noqa: E731
        patch.setattr("tandem.kernels.cpu.linear_layers.matmul", spy)
        groups = generate(engine, [request])
    assert read == {torch.bfloat16} and largest_gap(policy, groups, 1.0, 100) == 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        slow("qwen3.5 with experts", {}),
        slow("qwen3.5", {"lora__rank": 3, "model__quantize": "nf4"}),
        slow("attention sinks", {"lora__rank": 2}),
    ],
)
def test_a_run_has_no_gap_and_the_same_weights_at_any_thread_count(form, tmp_path, name, options):
    project = project_of(tmp_path, name)
    options = options | SHORT | {"model__dtype": "bfloat16"}
    one = train(project, **options, run__threads=1)
    assert_no_gap(one)
    assert steps(one)[0]["kl"] == 0
    assert weights(train(project, "three", **options, run__threads=3)) == weights(one)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT)
def test_every_exact_architecture_is_exact_in_bfloat16_and_near_float32(name):
    model = tiny_model(EXACT[name][0], **EXACT[name][1])
    policy = policy_of(model, dtype="bfloat16", kernels="exact")
    groups = generate(engine_of(policy, stop_ids=()), [Request(Tokens([5, 6, 7]), 2, 0, Sampling(3))])
    assert largest_gap(policy, groups, 1.0, 100) == 0
    trees = random_trees(0, [(7, [9, 4])])
    logprobs = policy.logprobs(trees, 1.0)
    logprobs.sum().backward()
    assert 1e-5 < (logprobs - torch.cat(padded_logprobs(model, trees, 1.0))).abs().median() < 0.05
