"""Each exact kernel against float64 PyTorch, and against itself at other shapes and thread counts."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tandem.kernels import PAGE_SIZE, KeySpans, LogitTransform, cpu, stock
from tandem.kernels.compact import compact, widened
from tandem.kernels.cpu import span_attention
from tandem.kernels.cpu.matmul import matmul
from tandem.system.threads import threads
from tests.kernels.formats import in_fewer_bits
from tests.support import relative_error

seeds = st.integers(0, 2**16)
kinds = st.sampled_from(["silu", "gelu", "gelu_tanh"])


def randn(seed, *shapes, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) * scale for shape in shapes]


def output_and_gradients(operation, kernels, inputs, dtype):
    leaves = [tensor.to(dtype).clone().requires_grad_() for tensor in inputs]
    output = operation(kernels, *(leaf * 1 for leaf in leaves))
    output.backward(randn(0, output.shape)[0].to(dtype))
    return [output.detach(), *(leaf.grad for leaf in leaves)]


def assert_right_at_any_thread_count(operation, inputs):
    expected = output_and_gradients(operation, stock, inputs, torch.float64)
    actual = output_and_gradients(operation, cpu, inputs, torch.float32)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= 3e-6 * (theirs.norm() + theirs.numel() ** 0.5)
    for count in (2, 3, 5):
        with threads(count):
            again = output_and_gradients(operation, cpu, inputs, torch.float32)
        assert all(map(torch.equal, again, actual))
    return actual[0]


@given(seeds, st.integers(1, 330), st.integers(1, 700), st.integers(1, 600))
def test_linear(seed, rows, outputs, depth):
    x, weight, bias = randn(seed, (rows, depth), (outputs, depth), (outputs,))
    whole = assert_right_at_any_thread_count(lambda kernels, *inputs: kernels.linear(*inputs), [x, weight, bias])
    for part in (slice(-1, None), slice(rows // 2)):
        assert torch.equal(cpu.linear(x[part], weight, bias), whole[part])


@pytest.mark.parametrize("rows", [1, 33, 300])
def test_long_products_keep_their_bits_in_every_storage_order(rows):
    a, b = randn(0, (rows, 5000), (5000, 37))
    expected = matmul(a, b)
    assert relative_error(expected, a.double() @ b.double()) < 5e-7
    for left in (a, a.T.contiguous().T, a.repeat_interleave(2, dim=1)[:, ::2]):
        for right in (b, b.T.contiguous().T):
            assert torch.equal(matmul(left, right), expected)


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, "nf4", "fp8", "mxfp4"])
@settings(max_examples=12)
@given(seeds, st.sampled_from([1, 9, 33, 300]), st.integers(1, 700), st.integers(1, 1100), st.integers(1, 3))
@example(0, 288, 60, 2500, 2)  # several slabs
@example(0, 2, 1, 1, 1)
def test_a_weight_in_fewer_bits_gives_the_bits_of_its_float32_values(kind, seed, rows, outputs, depth, count):
    depth += -depth % {"nf4": 64, "fp8": 32, "mxfp4": 32}.get(kind, 1)
    x, dy, weight = randn(seed, (rows, depth), (rows, outputs), (outputs, depth))
    narrow = in_fewer_bits(weight, kind)
    with threads(count):
        assert torch.equal(matmul(x, compact(narrow).T), matmul(x, widened(narrow).T))
        assert torch.equal(matmul(dy, compact(narrow)), matmul(dy, widened(narrow)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_widened_exactly(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[None]
    for weight in (values, values.as_strided(values.shape, (1, 1))):  # by vectors, and one at a time
        torch.testing.assert_close(matmul(torch.ones(1, 1), weight), values.float(), rtol=0, atol=0, equal_nan=True)


def test_a_wide_vocabulary():
    x, weight = randn(0, (40, 24), (20011, 24))
    assert relative_error(cpu.linear(x, weight, None), x.double() @ weight.double().T) < 3e-7


def test_the_weight_gradient_accumulates():
    x, weight, dy = randn(0, (9, 40), (21, 40), (9, 21))
    weight.requires_grad_()
    for _ in range(3):
        cpu.linear(x, weight, None).backward(dy)
    assert relative_error(weight.grad, 3 * dy.T @ x) < 1e-6


def test_kernels_refuse_what_they_would_misread():
    with pytest.raises(TypeError, match="float32"):
        matmul(torch.ones(2, 2, dtype=torch.bfloat16), torch.ones(2, 2))
    with pytest.raises(ValueError, match="cannot multiply"):
        matmul(torch.ones(2, 3), torch.ones(2, 2))
    with pytest.raises(ValueError, match="token below 4"):
        cpu.token_logprobs(torch.ones(1, 4), torch.tensor([4]), LogitTransform(), 1.0)
    with pytest.raises(ValueError, match="do not fit"):
        cpu.attention(*torch.ones(3, 1, 1, 4), KeySpans(torch.tensor([[0, 0, 0, 2]])), 1.0, 0.0)


@given(seeds, st.integers(1, 100), st.integers(4, 100), st.booleans())
def test_norm(seed, rows, size, center):
    x, weight, bias = randn(seed, (rows, size), (size,), (size,))
    whole = assert_right_at_any_thread_count(
        lambda kernels, *inputs: kernels.norm(*inputs, 1e-5, center), [x, weight, bias]
    )
    assert torch.equal(cpu.norm(x[-1:], weight, bias, 1e-5, center), whole[-1:])


@pytest.mark.parametrize("changed", [False, True])
def test_a_linear_layer_keeps_no_copy_of_a_norm_unless_that_was_changed(changed):
    def both(kernels, x, scale, weight):
        normed = kernels.norm(x, scale, scale, 1e-5, True)
        return kernels.linear(normed.mul_(2) if changed else normed, weight, None)

    inputs, kept = randn(0, (9, 40), (40,), (21, 40)), {}
    assert_right_at_any_thread_count(both, inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(x.data_ptr(), x), lambda x: x):
        both(cpu, *(tensor.requires_grad_() for tensor in inputs))
    assert sum(tensor.shape == (9, 40) for tensor in kept.values()) == 1 + changed


def test_a_norm_is_recomputed_though_sharding_has_freed_its_weight():
    x, scale, weight = (tensor.requires_grad_() for tensor in randn(0, (9, 40), (40,), (21, 40)))
    normed = cpu.norm(x, scale, None, 1e-5, False)
    scale.data.zero_()
    (gradient,) = torch.autograd.grad(cpu.linear(normed, weight, None).sum(), weight)
    assert torch.allclose(gradient[0], normed.sum(0), atol=1e-5)


@given(seeds, st.integers(1, 1000), kinds, st.sampled_from([0.1, 3.0, 100.0]))
def test_activate(seed, size, kind, scale):
    (x,) = randn(seed, (size,), scale=scale)
    whole = assert_right_at_any_thread_count(lambda kernels, x: kernels.activate(x, kind), [x])
    assert torch.equal(cpu.activate(x[size // 3 :], kind), whole[size // 3 :])


@given(seeds, st.integers(1, 40), st.integers(1, 70), kinds)
def test_gated_linear(seed, rows, size, kind):
    gate, up, weight, bias = inputs = randn(seed, (rows, size), (rows, size), (19, size), (19,))
    fused = assert_right_at_any_thread_count(
        lambda kernels, a, b, *rest: kernels.gated_linear(a, b, kind, *rest), inputs
    )
    assert torch.equal(fused, cpu.linear(cpu.activate(gate, kind) * up, weight, bias))


@given(seeds, st.integers(1, 9), st.integers(2, 3000), st.sampled_from([0.6, 1.0, 1.5]), st.sampled_from([0.0, 4.0]))
def test_token_logprobs(seed, rows, size, temperature, softcap):
    tokens = torch.randint(size, (rows,), generator=torch.Generator().manual_seed(seed))
    assert_right_at_any_thread_count(
        lambda kernels, logits: kernels.token_logprobs(logits, tokens, LogitTransform(0.5, softcap), temperature),
        randn(seed, (rows, size), scale=5.0),
    )


@given(seeds, st.integers(1, 5), st.integers(1, 40), st.integers(1, 40))
def test_rotate_has_the_bits_of_pytorch(seed, heads, rows, half):
    x, cos, sin = randn(seed, (rows, heads, 2 * half), (rows, 2 * half), (rows, 2 * half))

    def rotated(kernels, x):
        return kernels.rotate(x.transpose(0, 1), cos.to(x.dtype), sin.to(x.dtype))

    assert_right_at_any_thread_count(rotated, [x])
    ours, theirs = (output_and_gradients(rotated, kernels, [x], torch.float32) for kernels in (cpu, stock))
    assert all(map(torch.equal, ours, theirs))


@given(seeds, st.integers(1, 70), st.sampled_from([None, 0, 3]))
def test_embed(seed, size, padding):
    (weight,), ids = randn(seed, (7, size)), torch.randint(6, (1, 40), generator=torch.Generator().manual_seed(seed))
    assert_right_at_any_thread_count(lambda kernels, weight: kernels.embed(ids, weight, padding), [weight])
    ours, theirs = (weight.clone().requires_grad_() for _ in range(2))
    for dy in randn(seed, (1, 40, size), (1, 40, size)):  # the second adds to the first in place
        cpu.embed(ids, ours, padding).backward(dy)
        torch.nn.functional.embedding(ids, theirs, padding).backward(dy)
    assert torch.allclose(ours.grad, theirs.grad, atol=1e-5)


def test_a_long_tail_of_unlikely_tokens_still_counts():
    logits = torch.full((1, 150_000), -17.5)
    logits[0, 0] = 0.0
    expected = logits.double().log_softmax(-1)[0, 0]
    assert abs(cpu.token_logprobs(logits, torch.tensor([0]), LogitTransform(), 1.0)[0] - expected) < 1e-6


def tree_spans(trees):
    bounds = []
    for prompt, branches in trees:
        root = len(bounds)
        bounds += [(0, 0, root, root + i + 1) for i in range(prompt)]
        for length in branches:
            start = len(bounds)
            bounds += [(root, root + prompt, start, start + i + 1) for i in range(length)]
    return KeySpans(torch.tensor(bounds))


@given(
    seeds,
    st.lists(st.tuples(st.integers(1, 80), st.lists(st.integers(1, 20), max_size=4)), min_size=1, max_size=3),
    st.sampled_from([(1, 1), (9, 3), (4, 4), (20, 1)]),
    st.sampled_from([(8, 8), (64, 64), (22, 10)]),
    st.sampled_from([1, 5, 1000]),
    st.sampled_from([0.0, 2.0]),
)
def test_attention(seed, trees, heads, sizes, window, softcap):
    spans = tree_spans(trees).within(window)
    rows = len(spans.bounds)
    query, key, value = inputs = randn(
        seed, (heads[0], rows, sizes[0]), (heads[1], rows, sizes[0]), (heads[1], rows, sizes[1])
    )
    whole = assert_right_at_any_thread_count(
        lambda kernels, *inputs: kernels.attention(*inputs, spans, 0.2, softcap), inputs
    )

    # The last query alone, with its keys copied to one plain span, and any other selection of queries.
    a, b, c, d = spans.bounds[-1].tolist()
    seen = [*range(a, b), *range(c, d)]
    plain = KeySpans(torch.tensor([[0, 0, 0, len(seen)]]))
    assert torch.equal(cpu.attention(query[:, -1:], key[:, seen], value[:, seen], plain, 0.2, softcap), whole[-1:])
    some = torch.randperm(rows, generator=torch.Generator().manual_seed(seed))[:23]
    assert torch.equal(
        cpu.attention(query[:, some], key, value, KeySpans(spans.bounds[some]), 0.2, softcap), whole[some]
    )


@pytest.mark.parametrize("window", [5, 1000])
@pytest.mark.parametrize("sizes", [(48, 80), (33, 1), (32, 96)])
def test_attention_reads_no_unwritten_memory_and_has_the_same_bits_from_pages(sizes, window, monkeypatch):
    spaces = []

    def poisoned(floats):
        spaces.append(torch.full((floats * torch.get_num_threads() + 4096,), torch.nan))
        return spaces[-1][:-4096]

    monkeypatch.setattr(span_attention, "workspace", poisoned)
    tree = tree_spans([(150, [1, 1, 70, 2]), (1, [1])])
    rows = len(tree.bounds)
    ahead = torch.tensor([110 - row if 70 <= row <= 110 else 0 for row in range(rows)])  # as the tokens of an image see
    spans = tree.within(window).looking_ahead(ahead)
    query, key, value, sinks = inputs = randn(0, (6, rows, sizes[0]), (2, rows, sizes[0]), (2, rows, sizes[1]), (6,))
    whole = assert_right_at_any_thread_count(
        lambda kernels, *x: kernels.attention(*x[:3], spans, 0.2, 0.0, x[3]), inputs
    )

    pages = torch.tensor([1, 4, 2, 3])  # in the cache, row 128 follows row 63
    places = KeySpans(spans.bounds, pages=pages).cache_rows(torch.arange(rows))
    cache = [x.new_full((2, 5 * PAGE_SIZE, x.shape[2]), torch.nan).index_copy_(1, places, x) for x in (key, value)]
    for some in (list(range(rows)), [0], [63, 132], [150, 151, 221, 223, 225, 80]):
        paged = KeySpans(spans.bounds[some], pages=pages)
        assert torch.equal(cpu.attention(query[:, some], *cache, paged, 0.2, 0.0, sinks), whole[some])
    assert all(space[-4096:].isnan().all() for space in spaces)


def test_adamw_and_the_gradient_norm():
    def train(kernels):
        weights = [torch.nn.Parameter(weight) for weight in randn(0, (301, 70), (5,))]
        optimizer = kernels.adamw([{"params": weights}], lr=1e-2, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1)
        for step in range(5):
            for weight in weights:
                (weight.grad,) = randn(step + 1, weight.shape)
            optimizer.step()
        return torch.cat([weight.detach().flatten() for weight in weights]), kernels.gradient_norm(
            w.grad for w in weights
        )

    (weights, norm), (expected_weights, expected_norm) = train(cpu), train(stock)
    assert (weights - expected_weights).abs().max() < 2e-6
    assert norm == pytest.approx(expected_norm, rel=1e-6)
    with threads(5):
        again, same_norm = train(cpu)
    assert torch.equal(again, weights) and same_norm == norm
