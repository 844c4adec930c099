"""Attention on both sets of GPU kernels, against each query attended alone in float64."""

import importlib
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from triton.runtime.interpreter import InterpreterBuilder

from tandem.errors import Unsupported
from tandem.kernels import PAGE_SIZE, KeySpans, flash, gpu
from tandem.kernels.gpu.attention_gradient import readers
from tandem.model.packing import PackedBatch, pack
from tests.kernels.gpu.comparing import TOLERANCE, both_types, compare
from tests.support import random_trees, relative_error

pytestmark = pytest.mark.usefixtures("simulated_gpu")
module = importlib.import_module("tandem.kernels.gpu.attention")

TREES = st.lists(
    st.tuples(st.integers(1, 40), st.lists(st.integers(2, 20), min_size=1, max_size=3)), min_size=1, max_size=2
)
WINDOWS = st.sampled_from([0, 0, 3, 21])


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(module, "tiling", lambda *_: {"LANES": 16, "KEYS": 16})
    monkeypatch.setattr(module, "ENOUGH_PROGRAMS", 1)
    monkeypatch.setattr(module, "KEY_SEGMENT", 32)


def spans_of(packed, window, **options):
    spans = KeySpans(torch.tensor(packed.bounds), **options)
    return spans.within(window) if window else spans


def one_by_one(packed, window):
    def attend(query, key, value, _, scale, softcap):
        outputs, group = [], len(query) // len(key)
        for index, (a, b, c, d) in enumerate(packed.bounds):
            rows = [*range(a, b), *range(c, d)][-window:]
            keys, values = (tensor[:, rows].repeat_interleave(group, dim=0) for tensor in (key, value))
            scores = query[:, index, None] @ keys.mT * scale
            outputs.append((((scores / softcap).tanh() * softcap if softcap else scores).softmax(-1) @ values)[:, 0])
        return torch.stack(outputs)

    return attend


def operands(tokens, heads, key_heads, size, value_size):
    """Laid out as transformers does, with the heads of a token together."""
    shapes = (heads, size), (key_heads, size), (key_heads, value_size)
    return [torch.randn(tokens, *shape).transpose(0, 1) for shape in shapes]


@settings(max_examples=8)
@given(TREES, WINDOWS, st.sampled_from([0.0, 1.5]), st.sampled_from([(1, 1), (3, 1), (4, 2)]))
@example([(2, [2])], 0, 0.0, (18, 1))  # more heads to a key head than a tile has lanes
@example([(37, [19, 5]), (16, [3, 18])], 21, 1.5, (2, 1))
def test_a_tree_and_its_gradient(small_tiles, shapes, window, softcap, heads):
    packed = pack(random_trees(0, shapes))
    arguments = [*operands(len(packed), *heads, 20, 8), spans_of(packed, window), 0.3, softcap]
    compare("attention", arguments, torch.float32, reference=one_by_one(packed, window))


@pytest.mark.parametrize(("kernels", "size"), [(gpu, 16), (gpu, 160), (flash, 16)], ids=["exact", "wide", "flash"])
@pytest.mark.parametrize("window", [0, 30])
def test_bfloat16_in_the_tiles_of_a_gpu(kernels, size, window, monkeypatch):
    monkeypatch.setattr(module, "ENOUGH_PROGRAMS", 1)
    packed = pack(random_trees(0, [(70, [9, 1, 30]), (1, [4, 2])]))
    arguments = [*operands(len(packed), 4, 2, size, size), spans_of(packed, window), size**-0.5, 0.0]
    compare("attention", arguments, torch.bfloat16, kernels, one_by_one(packed, window))


@pytest.mark.parametrize("kernels", [gpu, flash], ids=["exact", "flash"])
def test_some_of_the_queries_with_all_the_keys(small_tiles, kernels):
    """As one rank has them in sequence parallelism."""
    whole = pack(random_trees(0, [(20, [9, 12]), (5, [8])]))
    own = [token for token in range(len(whole)) if token // 7 % 2]
    packed, (query, *rest) = (
        PackedBatch(bounds=[whole.bounds[token] for token in own]),
        operands(len(whole), 2, 1, 16, 16),
    )
    arguments = [query[:, own], *rest, spans_of(packed, 11), 0.25, 0.0]
    compare("attention", arguments, torch.bfloat16, kernels, one_by_one(packed, 11))


def decode_step(packed, tokens, split):
    """Those tokens of a tree over a cache that holds it elsewhere, with `split` of the shared keys among their own."""
    step, sources, places = PackedBatch(), [], {}
    for a, b, c, d in (packed.bounds[token] for token in tokens):
        shared, own = range(a, max(a, b - split)), [*range(max(a, b - split), b), *range(c, d)]
        if shared not in places:
            places[shared] = range(len(sources) + 3, len(sources) + 3 + len(shared))
            sources += [-1] * 3 + list(shared)
        step.extend([0], own_start=len(sources) + 1, done=len(own) - 1, shared=places[shared])
        sources += [-1, *own]
    return step, sources


def from_cache(kernels, tensors, packed, tokens, split, window):
    (query, key, value), (step, sources) = tensors, decode_step(packed, tokens, split)
    unwritten = torch.full_like(key[:, :1], torch.nan)
    key, value = (torch.cat([tensor, unwritten], dim=1)[:, sources] for tensor in (key, value))
    return kernels.attention(query[:, tokens], key, value, spans_of(step, window, resident=True), 0.3, 0.0)


@both_types
@settings(max_examples=6)
@given(TREES, WINDOWS, st.sampled_from([0, 1, 17]), st.data())
def test_the_cache_gives_the_bits_of_the_tree(small_tiles, dtype, shapes, window, split, data):
    packed = pack(random_trees(0, [(35, [6, 17]), *shapes]))
    tensors = [tensor.to(dtype) for tensor in operands(len(packed), 2, 1, 16, 16)]
    tree = gpu.attention(*tensors, spans_of(packed, window), 0.3, 0.0)
    tokens = [39, 55, *data.draw(st.lists(st.integers(0, len(packed) - 1), max_size=9))]
    assert torch.equal(from_cache(gpu, tensors, packed, tokens, split, window), tree[tokens])


def paged_step(packed, tokens, tensors, window, resident):
    """The arguments of attention for those tokens of a tree, whose keys lie in the pages of a cache in reverse."""
    query, *rest = tensors
    pages = torch.arange(len(packed) // PAGE_SIZE + 1).flip(0)
    spans = spans_of(PackedBatch(bounds=[packed.bounds[token] for token in tokens]), 0, pages=pages)
    rows = spans.cache_rows(torch.arange(len(packed)))
    cache = [x.new_full((len(x), len(pages) * PAGE_SIZE, x.shape[2]), torch.nan).index_copy_(1, rows, x) for x in rest]
    spans = replace(spans, resident=True, max_length=256) if resident else spans
    return query[:, tokens], *cache, spans.within(window) if window else spans, 0.3, 0.0


@pytest.fixture
def products(monkeypatch):
    found = []
    dot = InterpreterBuilder.create_dot
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda *arguments: found.append(1) or dot(*arguments))
    return found


@pytest.fixture
def grids(monkeypatch):
    found = []
    monkeypatch.setattr(module, "launch", lambda *a, launch=module.launch, **k: found.append(a[1]) or launch(*a, **k))
    return found


@both_types
@pytest.mark.parametrize(("window", "resident"), [(0, True), (40, True), (0, False)])
def test_keys_split_over_programs_give_the_bits_of_the_tree(small_tiles, grids, monkeypatch, dtype, window, resident):
    packed = pack(random_trees(0, [(60, [40, 6]), (2, [2])]))
    tokens = [31, 32, 95, 98, 103, 105]  # on both sides of a segment's end, in the prompt and after it
    tensors = [tensor.to(dtype) for tensor in operands(len(packed), 2, 1, 16, 8)]
    tree = gpu.attention(*tensors, spans_of(packed, window), 0.3, 0.0)
    monkeypatch.setattr(module, "ENOUGH_PROGRAMS", len(tokens) if resident else 1)  # siblings stay apart
    for splits in (1, 3):
        monkeypatch.setattr(module, "SPLIT_PROGRAMS", splits * len(tokens))
        grids.clear()
        assert torch.equal(gpu.attention(*paged_step(packed, tokens, tensors, window, resident)), tree[tokens])
        # A program for each query of a decode step, and otherwise for each sample's queries.
        assert grids[0] == (6 if resident else 4, 1, splits) and len(grids) == (1 if splits == 1 else 2)


@both_types
@settings(max_examples=5)
@given(TREES, WINDOWS, st.sampled_from([1, 3, 18]), st.sampled_from([1, 64]))
@example([(32, [3, 2]), (15, [4, 4])], 0, 3, 1)
def test_siblings_that_read_their_prompt_together_get_the_bits_of_the_tree(
    small_tiles, dtype, shapes, window, group, most
):
    packed = pack(random_trees(0, [(53, [20, 2, 5]), *shapes]))
    tokens = [segment.stop - 1 for segment in packed.segments]
    tensors = [tensor.to(dtype) for tensor in operands(len(packed), group, 1, 16, 8)]
    tree = gpu.attention(tensors[0][:, tokens], *tensors[1:], *unpaged(packed, tokens, window))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "SPLIT_PROGRAMS", most)
        assert torch.equal(gpu.attention(*paged_step(packed, tokens, tensors, window, resident=True)), tree)


def unpaged(packed, tokens, window):
    return spans_of(PackedBatch(bounds=[packed.bounds[token] for token in tokens]), window), 0.3, 0.0


def test_a_decode_step_reads_each_prompt_once(small_tiles, products):
    packed = pack(random_trees(0, [(48, [2] * 8), (35, [2] * 5)]))
    tokens = [token for token, (_, shared_stop, *_) in enumerate(packed.bounds) if shared_stop]
    gpu.attention(*paged_step(packed, tokens, operands(len(packed), 2, 1, 16, 16), 0, resident=True))
    assert len(products) == 2 * (3 + 2 + 13)  # two for each whole block of a prompt, and for each sample's own block


@pytest.mark.parametrize("window", [0, 5])
def test_tokens_that_see_the_rest_of_their_image(small_tiles, window):
    packed = pack(random_trees(0, [(45, [4, 3])]))
    ahead = torch.tensor([40 - token if 12 <= token <= 40 else 0 for token in range(len(packed))])
    tensors = operands(len(packed), 2, 1, 16, 16)
    spans = spans_of(packed, window).looking_ahead(ahead)
    compare("attention", [*tensors, spans, 0.3, 0.0], torch.float32)
    *paged, paged_spans, _, _ = paged_step(packed, range(len(packed)), tensors, window, resident=False)
    found = gpu.attention(*paged, paged_spans.looking_ahead(ahead), 0.3, 0.0)
    assert torch.equal(found, gpu.attention(*tensors, spans, 0.3, 0.0))
    with pytest.raises(Unsupported, match="image"):
        flash.attention(*tensors, spans, 0.3, 0.0)


@pytest.mark.parametrize("window", [0, 3, 21])
def test_flash_attention_from_the_cache(window):
    packed, tokens = pack(random_trees(0, [(35, [6, 17]), (1, [3])])), [39, 55, 0, 20, 57]
    tensors = [tensor.bfloat16() for tensor in operands(len(packed), 6, 2, 16, 16)]
    expected = one_by_one(packed, window)(*(tensor.double() for tensor in tensors), None, 0.3, 0.0)[tokens]
    assert relative_error(from_cache(flash, tensors, packed, tokens, 1, window), expected) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("groups", [1, 3])
def test_masked_blocks_are_skipped(small_tiles, products, groups):
    packed = pack(random_trees(0, [(16, [17, 17])] * groups))
    tensors = [tensor.requires_grad_() for tensor in operands(len(packed), 1, 1, 16, 16)]
    gpu.attention(*tensors, packed.spans(), 1.0, 0.0).sum().backward()
    assert len(products) == groups * 5 * 9  # 5 of a group's 9 blocks are seen, at 2 + 3 + 4 products


@given(TREES, WINDOWS)
def test_every_reader_of_a_block_of_keys_is_in_its_range(shapes, window):
    spans = spans_of(pack(random_trees(0, shapes)), window)
    ranges = readers(spans, len(spans.bounds), 8, torch.device("cpu")).view(-1, 2, 2)
    for query, both in enumerate(spans.bounds.view(-1, 2, 2).tolist()):
        for span, (start, stop) in enumerate(both):
            assert all(ranges[row // 8, span, 0] <= query < ranges[row // 8, span, 1] for row in range(start, stop))
