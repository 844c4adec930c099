"""The kernels of recurrent layers against their definitions in float64, and against themselves in other pieces."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tandem.kernels import KeySpans, Recurrence, cpu, stock
from tests.kernels.recurrences import by_definition, forest, in_one_pass, in_pieces, random_recurrence
from tests.kernels.test_cpu import assert_right_at_any_thread_count, output_and_gradients, randn

FORESTS = st.lists(st.tuples(st.integers(1, 40), st.lists(st.integers(1, 40), max_size=3)), min_size=1, max_size=3)
SIZES = st.tuples(st.integers(1, 2), st.integers(1, 3), st.sampled_from([16, 48]), st.sampled_from([16, 32]))


@settings(max_examples=12)
@given(FORESTS, SIZES, st.booleans())
@example([(70, [130, 3, 64]), (1, [1])], (2, 2, 32, 32), True)
def test_linear_attention(shapes, sizes, delta):
    segments, paths = forest(shapes)
    inputs = random_recurrence(segments.tokens, *sizes)

    def run(kernels, *parts):
        return in_one_pass(kernels, Recurrence(*parts), segments, delta)

    defined = output_and_gradients(
        lambda _, *x: by_definition(Recurrence(*x), paths, delta), None, inputs, torch.float64
    )
    torch.testing.assert_close(output_and_gradients(run, stock, inputs, torch.float64), defined)
    whole = assert_right_at_any_thread_count(run, inputs)
    for size in (1, 7):
        assert torch.equal(in_pieces(cpu, inputs, paths[-1], size, delta), whole[paths[-1]])
        torch.testing.assert_close(in_pieces(stock, inputs, paths[-1], size, delta), whole[paths[-1]])


@settings(max_examples=15)
@given(FORESTS, st.integers(2, 7), st.integers(1, 70))
def test_causal_conv(shapes, width, channels):
    segments, paths = forest(shapes)
    table, taps, _ = segments.taps(width)
    x, weight = randn(0, (segments.tokens, channels), (width, channels))
    inputs = F.pad(x, (0, 0, 0, len(table) * (width - 1)))
    whole = assert_right_at_any_thread_count(lambda kernels, x, w: kernels.causal_conv(x, taps, w), [inputs, weight])
    for rows in paths:
        expected = F.conv1d(F.pad(x[rows].T, (width - 1, 0)), weight.T[:, None], groups=channels).T
        torch.testing.assert_close(whole[rows], expected)


@pytest.mark.parametrize("kind", ["sigmoid", "tanh", "exp", "log", "softplus"])
def test_elementwise(kind):
    x = torch.linspace(0.01, 30, 1003) if kind == "log" else torch.linspace(-30, 30, 1003)
    whole = assert_right_at_any_thread_count(lambda kernels, x: kernels.elementwise(x, kind), [x])
    torch.testing.assert_close(whole, stock.elementwise(x.double(), kind).float(), rtol=1e-6, atol=0)
    assert torch.equal(cpu.elementwise(x[5:12], kind), whole[5:12])


@pytest.mark.parametrize("group", [1, 3])
def test_attention_with_sinks(group):
    inputs = randn(0, (2 * group, 37, 24), (2, 37, 24), (2, 37, 24), (2 * group,))
    spans = KeySpans(torch.tensor([[0, 0, 0, row + 1] for row in range(37)])).within(9)
    whole = assert_right_at_any_thread_count(
        lambda kernels, *x: kernels.attention(*x[:3], spans, 0.2, 0.0, x[3]), inputs
    )
    last = cpu.attention(inputs[0][:, -1:], *inputs[1:3], KeySpans(spans.bounds[-1:]), 0.2, 0.0, inputs[3])
    assert torch.equal(last, whole[-1:])
