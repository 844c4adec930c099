"""Stands in for a GPU: Triton's interpreter with bfloat16, CUDA graphs that replay, and FlashAttention."""

import contextlib
import functools
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tandem.kernels.graphs import Graphs


def interpret(patch):
    """As TRITON_INTERPRET does when it is set before Triton is imported, but only for as long as `patch` lasts."""
    interpreted = functools.cache(lambda function: interpreter.InterpretedFunction(function))

    def run(kernel, *arguments, **options):
        def start():
            with _disable_current_modes(), np.errstate(all="ignore"):
                interpreted(kernel.fn).run(*arguments, **options)

        start()
        if Recording.current:
            Recording.current.actions.append(start)

    # Once, and not again for each call within a kernel, which would take most of the time.
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    scope.set_attr(tl.tensor, "__index__", lambda scalar: scalar.handle.data.item())  # Triton 3.6's needs an old NumPy
    patch.setattr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
    patch.setattr(JITFunction, "run", run)
    patch.setattr(JITFunction, "__call__", lambda function, *a, **k: interpreted(function.fn).rewrite()(*a, **k))
    patch.setattr(interpreter.InterpreterBuilder, "create_dot", _dot)
    patch.setattr(interpreter, "_convert_float", _convert)
    patch.setattr(interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))
    _remember_types(patch)
    patch.setenv("TRITON_INTERPRET", "1")
    return scope


def _remember_types(patch):
    """The interpreter works out the type of each result anew, which takes longer than the arithmetic."""
    build = tl.block_type.__init__
    blocks = {}

    def build_once(block, element, shape):
        key = (element.name, *map(int, shape))
        if key not in blocks:
            build(block, element, shape)
            blocks[key] = dict(vars(block))
        vars(block).update(blocks[key])

    convert = interpreter._get_np_dtype
    numpy_types = {}

    def convert_once(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = convert(kind)
        return numpy_types[kind.name]

    patch.setattr(tl.block_type, "__init__", build_once)
    patch.setattr(interpreter, "_get_np_dtype", convert_once)


def _convert(values, source, target, _):
    """The interpreter cuts bits off, where a GPU rounds to the nearest even."""
    if source == tl.bfloat16:
        return values.astype(np.uint32) << 16
    return torch.from_numpy(values.copy()).bfloat16().view(torch.uint16).numpy()


def _dot(_, a, b, total, *__):
    """The interpreter takes bfloat16 for integers. Like tensor cores, this adds 16 terms at a time."""
    a, b = (
        _convert(x.data, x.dtype, None, None).view(np.float32) if x.dtype == tl.bfloat16 else x.data for x in (a, b)
    )
    result = total.data
    for at in range(0, len(b), 16):
        result = (result + a[:, at : at + 16].astype(np.float64) @ b[at : at + 16]).astype(np.float32)
    return interpreter.TensorHandle(result, tl.float32)


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same operations on the same memory, and none of the Python around them."""

    current = None
    replays = 0

    def __init__(self):
        super().__init__()
        self.actions = []

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})

        def repeat():
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs or {})), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
                elif isinstance(new, torch.ScriptObject):  # a collective's
                    torch.distributed.Work.unbox(new).wait()

        autocast = torch.is_autocast_enabled("cpu")
        self.actions.append(torch.autocast("cpu", enabled=autocast)(repeat) if autocast else repeat)
        return result

    def replay(self):
        Recording.replays += 1
        for action in self.actions:
            action()


def record_graphs(patch):
    def run_and_capture(_, step):
        with Recording() as recording, patch.context() as inner:
            inner.setattr(Recording, "current", recording)
            step()
        return recording.replay

    patch.setattr(Graphs, "run_and_capture", run_and_capture)


@contextlib.contextmanager
def flash_attention():
    """Gives PyTorch's operator a CPU implementation, so calls meet its real schema and its real gradient formula."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _flash_forward, "CPU")
        library.impl("_flash_attention_backward", _flash_backward, "CPU")
        yield


def _sequences(query, key, value, query_starts, key_starts, most_queries, causal, scale, window, lengths=None):
    """For each sequence: its query rows, its key rows, and its masked scores as [heads, queries, keys]."""
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16 and query.shape[2] % 8 == 0
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1 and len(query_starts) == len(key_starts)
    for limits in (query_starts, key_starts, query_starts if lengths is None else lengths):
        assert limits.dtype == torch.int32 and limits.is_contiguous()
    lengths = key_starts.diff() if lengths is None else lengths
    for first, stop, start, length in torch.stack([query_starts[:-1], query_starts[1:], key_starts[:-1], lengths], 1):
        assert stop - first <= most_queries
        rows, keys = slice(first, stop), slice(start, start + length)
        scores = _heads(query[rows], query) @ _heads(key[keys], query).mT * scale
        behind = torch.arange(length - (stop - first), length)[:, None] - torch.arange(length)  # aligned at the end
        hidden = ((behind < 0) & causal) | (behind > (length if window is None else window))
        yield rows, keys, scores.masked_fill(hidden, -torch.inf)


def _heads(rows, query):
    return rows.double().repeat_interleave(query.shape[1] // rows.shape[1], dim=1).transpose(0, 1)


def _flash_forward(query, key, value, query_starts, key_starts, most_queries, _, __, causal, ___, **options):
    output, log_totals = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    settings = causal, options["scale"], options.get("window_size_left"), options.get("seqused_k")
    for rows, keys, scores in _sequences(query, key, value, query_starts, key_starts, most_queries, *settings):
        output[rows] = (scores.softmax(-1) @ _heads(value[keys], query)).transpose(0, 1)
        log_totals[:, rows] = scores.logsumexp(-1) if scores.numel() else torch.inf
    return output, log_totals, *(torch.zeros(2) for _ in range(3))


def _flash_backward(incoming, query, key, value, _, __, query_starts, key_starts, most_queries, *rest, **options):
    d_query, d_key, d_value = (torch.zeros_like(tensor) for tensor in (query, key, value))
    settings = rest[2], options["scale"], options.get("window_size_left")
    for rows, keys, scores in _sequences(query, key, value, query_starts, key_starts, most_queries, *settings):
        weights, d_output = scores.softmax(-1), _heads(incoming[rows], query)
        d_weights = d_output @ _heads(value[keys], query).mT
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * options["scale"]
        d_query[rows] = (d_scores @ _heads(key[keys], query)).transpose(0, 1)
        for total, parts in ((d_key, d_scores.mT @ _heads(query[rows], query)), (d_value, weights.mT @ d_output)):
            total[keys] = parts.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return d_query, d_key, d_value
