"""Each exact GPU kernel alone, for `gpu_check.py`: its values, its bits in batches of any size, and its time.

A time stands beside that of PyTorch's own operation, which for a product is cuBLAS, and beside the rate at which the
device copies memory. The sizes are those of Qwen3-1.7B.
"""

import copy
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tandem.kernels import PAGE_SIZE, Draws, Heads, KeySpans, LogitTransform, Recurrence, flash, gpu, stock
from tandem.kernels.compact import Compact, compact, raw, stored, widened
from tandem.kernels.graphs import Graphs, first_wait
from tandem.kernels.nf4 import NF4, encode_blocks
from tandem.kernels.routes import Routes
from tandem.kernels.segments import Segment, Segments

Finding = tuple[str, str, str, str]  # the check, its result, the target and the verdict

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
TOLERANCE = 0.02  # a few roundings to bfloat16
BEYOND_THE_CACHE = 2**28 if DEVICE.type == "cuda" else 1  # bytes; timed inputs take turns, so that none stays in L2
CUBLAS_TARGET = 1.15


@dataclass(frozen=True)
class Sizes:
    hidden: int = 2048
    intermediate: int = 6144
    key_heads: int = 8  # each has two query heads
    head: int = 128
    vocabulary: int = 151936
    batches: tuple[int, ...] = (1, 16, 200, 600)  # on both sides of the change of tiles
    timed: tuple[int, ...] = (16, 512, 8192)
    decoding: tuple[tuple[int, int], ...] = ((16, 4000), (512, 700))  # samples, and the tokens of each one's own
    prompt: int = 600


TINY = Sizes(64, 64, 1, 16, 64, (1, 5), (2,), ((2, 3),), 66)


@dataclass(frozen=True)
class Operation:
    """`call` takes a set of kernels, the tensors that `rows` makes for a number of rows, and then the `weights`."""

    name: str
    call: Callable[..., Tensor]
    rows: Callable[[int], list[Tensor]]
    weights: Sequence[Tensor] = ()
    causal: bool = False  # a row depends on those before it
    rival: str = "PyTorch"
    most_rows: int = 2**20


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def products(sizes: Sizes) -> Iterator[Finding]:
    def joined(kernels: Any, x: Tensor, *weights: Tensor) -> Tensor:
        if kernels is gpu:
            outputs = gpu.linears(x, weights, [None] * len(weights))
        else:
            outputs = [kernels.linear(x, weight, None) for weight in weights]
        return torch.cat(outputs, dim=1) if torch.is_grad_enabled() else outputs[0]  # no copy is timed

    up = random(sizes.intermediate, sizes.hidden)
    for name, weights in {
        "square": [random(sizes.hidden, sizes.hidden)],
        "up": [up],
        "down": [up.T.contiguous()],
        "with LoRA of rank 8": [up, random(8, sizes.hidden)],
        "NF4": [compact(NF4.of(*encode_blocks(up.float()), len(up)))],
    }.items():
        rows = functools.partial(lambda width, count: [random(count, width)], weights[0].shape[1])
        yield from examine(Operation(f"matmul, {name}", joined, rows, weights, rival="cuBLAS"), sizes)


def experts(sizes: Sizes) -> Iterator[Finding]:
    def call(kernels: Any, x: Tensor, choices: Tensor, stack: Tensor) -> Tensor:
        return kernels.expert_linear(x, stack, Routes(choices, len(stack)))

    def rows(count: int) -> list[Tensor]:
        return [random(count, 1, sizes.hidden), random(count, 8).topk(2).indices]

    yield from examine(Operation("expert_matmul", call, rows, [random(8, sizes.hidden // 2, sizes.hidden)]), sizes)


def row_kernels(sizes: Sizes) -> Iterator[Finding]:
    def rotated(kernels: Any, x: Tensor, angles: Tensor, weight: Tensor) -> Tensor:
        query, key, value = x.permute(1, 2, 0, 3)
        cos, sin = angles.detach().unbind(1)
        if kernels is gpu:
            heads = gpu.attention_inputs(Heads(query, weight, 1e-6), Heads(key, weight, 1e-6), value, cos, sin, None)
        else:
            heads = [stock.rotate(stock.norm(part, weight, None, 1e-6, False), cos, sin) for part in (query, key)]
        return torch.cat(heads[:2]).transpose(0, 1)

    for operation in (
        Operation(
            "normalization",
            lambda kernels, x, weight: kernels.norm(x, weight, None, 1e-6, False),
            lambda count: [random(count, sizes.hidden).float()],
            [random(sizes.hidden).float()],
        ),
        Operation(
            "activation",
            lambda kernels, x, up: gpu.gated(x, up, "silu") if kernels is gpu else stock.activate(x, "silu") * up,
            lambda count: [random(count, sizes.intermediate) for _ in range(2)],
        ),
        Operation(
            "rotary",
            rotated,
            lambda count: [random(count, 3, sizes.key_heads, sizes.head), random(count, 2, sizes.head).float()],
            [random(sizes.head).float()],
        ),
        Operation(
            "softmax",
            lambda kernels, x, tokens: kernels.token_logprobs(x.clone(), tokens, LogitTransform(), 0.8),
            lambda count: [random(count, sizes.vocabulary), torch.randint(sizes.vocabulary, (count,), device=DEVICE)],
            most_rows=512,
        ),
    ):
        yield from examine(operation, sizes)


def sampling(sizes: Sizes) -> Iterator[Finding]:
    for name, top_p, top_k in (("sampling", 1.0, 0), ("sampling, top-p and top-k", 0.9, 20)):

        def draw(kernels: Any, logits: Tensor, uniform: Tensor, top_p: float = top_p, top_k: int = top_k) -> Tensor:
            ones = torch.ones_like(uniform)
            draws = Draws(uniform, ones, ones * top_p, (ones * top_k).long(), ones * 0, filtered=top_k > 0)
            return kernels.sample(logits, LogitTransform(), draws)[0]

        def rows(count: int) -> list[Tensor]:
            return [4 * random(count, sizes.vocabulary), torch.rand(count, device=DEVICE)]

        inputs = rows(sizes.batches[-1])
        agreeing = float((draw(gpu, *inputs) == draw(stock, *inputs)).float().mean())  # rounding may move a few
        yield f"{name}: PyTorch's tokens", f"{agreeing:.1%}", "over 97%", _verdict(agreeing > 0.97)
        operation = Operation(name, draw, rows, most_rows=512)
        yield _bits(operation, inputs, sizes)
        yield from _times(operation, sizes)


def recurrence(sizes: Sizes) -> Iterator[Finding]:
    heads, size = sizes.key_heads, sizes.head
    segments = functools.cache(lambda count: Segments.of([Segment(0, count)], DEVICE))

    def call(kernels: Any, x: Tensor, gates: Tensor) -> Tensor:
        inputs = Recurrence(*x.unbind(1), *gates.unbind(1))
        return kernels.linear_attention(inputs, segments(len(x)), gates.new_zeros(2, heads, size, size), True)

    def rows(count: int) -> list[Tensor]:
        gates = torch.rand(count, 2, heads, device=DEVICE) - torch.tensor([[1.0], [0.0]], device=DEVICE)
        return [random(count, 3, heads, size) * size**-0.5, gates]

    yield from examine(Operation("recurrence", call, rows, causal=True), sizes)


def attention(sizes: Sizes) -> Iterator[Finding]:
    def call(kernels: Any, *tensors: Tensor) -> Tensor:
        spans = _tree(len(tensors[0]), sizes.prompt // 2)
        return _with_flash(kernels).attention(*(x.transpose(0, 1) for x in tensors), spans, sizes.head**-0.5, 0.0)

    def rows(count: int) -> list[Tensor]:
        return [random(count, times * sizes.key_heads, sizes.head) for times in (2, 1, 1)]

    yield from examine(Operation("attention", call, rows, causal=True, rival="FlashAttention"), sizes)
    for samples, length in sizes.decoding:
        yield from _decoding(sizes, samples, length)


def _with_flash(kernels: Any) -> Any:
    return flash if kernels is stock else kernels


@functools.cache
def _tree(tokens: int, prompt: int) -> KeySpans:
    """A prompt, and then samples of up to 1,000 tokens."""
    own = [(0, 0, 0) if row < prompt else (0, prompt, row - (row - prompt) % 1000) for row in range(tokens)]
    return KeySpans(torch.tensor([(*starts, row + 1) for row, starts in enumerate(own)]))


def _decoding(sizes: Sizes, samples: int, length: int) -> Iterator[Finding]:
    """Samples in groups of 8 attend to shuffled pages, and must get the bits of the same keys in one packed row."""
    name = f"attention, decoding {samples} x {sizes.prompt + length} keys"
    room = -(-max(length, sizes.prompt) // PAGE_SIZE) * PAGE_SIZE
    starts = [(room * (samples + sample // 8), room * sample) for sample in range(samples)]
    bounds = torch.tensor([(shared, shared + sizes.prompt, own, own + length) for shared, own in starts])
    rows = starts[-1][0] + room
    pages = torch.randperm(rows // PAGE_SIZE, device=DEVICE)
    paged = KeySpans(bounds.to(DEVICE), resident=True, max_length=sizes.prompt + length, pages=pages)
    query = random(samples, 2 * sizes.key_heads, sizes.head).transpose(0, 1)
    cache = random(2, sizes.key_heads, rows, sizes.head)
    packed = cache[:, :, paged.cache_rows(torch.arange(rows, device=DEVICE))]
    expected = gpu.attention(query, *packed, KeySpans(bounds), 0.1, 0.0)
    same = torch.equal(gpu.attention(query, *cache, paged, 0.1, 0.0), expected)
    yield f"{name}: bits", "same" if same else "other than in training", "same", _verdict(same)
    ours, theirs = (_seconds([functools.partial(k.attention, query, *cache, paged, 0.1, 0.0)]) for k in (gpu, flash))
    read = cache[:, :, 0].nbytes * (samples * length + -(-samples // 8) * sizes.prompt)
    yield f"{name}: time", _timing(ours, theirs, "FlashAttention", read), "", ""


def examine(operation: Operation, sizes: Sizes) -> Iterator[Finding]:
    """Compare the result and every gradient with PyTorch's in float32. Then check the bits, and take the times."""
    rows = operation.rows(sizes.batches[-1])
    inputs = [*rows, *operation.weights]
    wide = [widened(x) if x.is_floating_point() else x for x in inputs]
    trained = [x.is_floating_point() and not isinstance(x, Compact) for x in inputs]
    results = []
    for kernels, tensors in ((gpu, inputs), (stock, wide)):
        leaves = [x.detach().requires_grad_() if trains else x for x, trains in zip(tensors, trained, strict=True)]
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=kernels is gpu):
            output = operation.call(kernels, *leaves)
        output.backward(torch.arange(output.numel(), device=DEVICE).sin().view(output.shape).to(output))
        results.append([output.detach(), *(leaf.grad for leaf in leaves if leaf.grad is not None)])
    errors = torch.stack([(found.float() - true).norm() / true.norm() for found, true in zip(*results, strict=True)])
    result = f"{errors[0]:.1e}, gradients {errors[1:].max():.1e}"
    yield f"{operation.name}: error", result, f"under {TOLERANCE}", _verdict(bool((errors < TOLERANCE).all()))
    yield _bits(operation, rows, sizes)
    yield from _times(operation, sizes)


def _bits(operation: Operation, rows: list[Tensor], sizes: Sizes) -> Finding:
    with torch.autocast(DEVICE.type, torch.bfloat16):
        whole = operation.call(gpu, *rows, *operation.weights)
        parts = {count: slice(count) if operation.causal else slice(-count, None) for count in sizes.batches[:-1]}
        differing = [
            count
            for count, part in parts.items()
            if not torch.equal(operation.call(gpu, *(x[part].clone() for x in rows), *operation.weights), whole[part])
        ]
    result = f"batches of {differing} differ from one of {len(whole)}" if differing else "same"
    return f"{operation.name}: bits", result, "same", _verdict(not differing)


def _times(operation: Operation, sizes: Sizes) -> Iterator[Finding]:
    for count in (count for count in sizes.timed if count <= operation.most_rows):
        inputs = [*operation.rows(count), *operation.weights]
        size = sum(raw(stored(x)).nbytes for x in inputs)
        turns = range(min(32, -(-BEYOND_THE_CACHE // size)))
        # cuBLAS gets a quantized matrix already decoded.
        plain = [widened(x).bfloat16() if isinstance(x, Compact) else x for x in inputs]
        with torch.autocast(DEVICE.type, torch.bfloat16):
            size += operation.call(gpu, *inputs).nbytes
            ours, theirs = (
                _seconds([functools.partial(operation.call, kernels, *copy.deepcopy(tensors)) for _ in turns])
                for kernels, tensors in ((gpu, inputs), (stock, plain))
            )
        target = (f"at most {CUBLAS_TARGET}x", "met" if ours <= CUBLAS_TARGET * theirs else "missed")
        result = _timing(ours, theirs, operation.rival, size)
        yield f"{operation.name}: {count} rows", result, *(target if operation.rival == "cuBLAS" else ("", ""))


def _timing(ours: float, theirs: float, rival: str, size: int) -> str:
    return f"{ours * 1e6:.0f} us, {ours / theirs:.2f}x {rival}, {size / ours / memory_rate():.0%} of the memory rate"


@functools.cache
def memory_rate() -> float:
    """The bytes that a large copy reads and writes in a second."""
    source, target = torch.empty(2, 2 * BEYOND_THE_CACHE, dtype=torch.uint8, device=DEVICE)
    return 2 * source.nbytes / _seconds([lambda: target.copy_(source)])


@torch.no_grad()
def _seconds(calls: list[Callable[[], Any]]) -> float:
    """The mean time of a call. They run from a CUDA graph if they can, so that Python's own time does not count."""

    def step() -> None:
        for call in calls:
            call()

    on_gpu = DEVICE.type == "cuda"
    repeats = 20 if on_gpu else 1
    if on_gpu:
        calls[0]()  # the first call derives what the later ones share
        step = step if first_wait(calls[0], DEVICE) else Graphs(DEVICE).run_and_capture(step)
        step()
        torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        step()
    if on_gpu:
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats / len(calls)


def _verdict(passed: bool) -> str:
    return "passed" if passed else "FAILED"
