"""Compiles every kernel as a model would launch it, and prints what came of each: `compile_all.py 90 qwen3 gemma2`.

No GPU is needed: Triton is told of one, and nothing is started.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import get_args

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from tandem.kernels import CacheWrite, Draws, Heads, KeySpans, LogitTransform, Recurrence, gpu
from tandem.kernels.compact import compact
from tandem.kernels.gpu import matmul
from tandem.kernels.interface import Elementwise
from tandem.kernels.nf4 import NF4, encode_blocks
from tandem.kernels.quantized import FP8, MXFP4
from tandem.kernels.routes import Routes
from tandem.kernels.segments import Segment, Segments


def launch_all(dtype, hidden, head_size, softcap, kind, center):
    def tensor(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, requires_grad=True)

    rows, transform = 272, LogitTransform(1.0, softcap)
    x, weight, bias = tensor(rows, hidden), tensor(hidden, hidden), tensor(hidden) if center else None
    heads = [tensor(rows, count, head_size).transpose(0, 1) for count in (16, 8, 8)]
    spans = KeySpans(torch.tensor([[0, 0, 0, row + 1] for row in range(rows)]))
    logits, gate = tensor(1, 151936, dtype=dtype), tensor(rows, hidden, dtype=dtype)
    quantized = compact(NF4.of(*encode_blocks(torch.zeros(64, hidden)), 64))
    codes = torch.zeros(4, 64, hidden, dtype=torch.uint8)
    fp8 = FP8.packed(codes[0], torch.zeros(64, hidden // 128), 128)
    mxfp4 = MXFP4.packed(codes[..., ::2], codes[..., ::32], MXFP4.BLOCK)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        gpu.linear(x[:1], weight, bias)
        paged = KeySpans(spans.bounds, resident=True, pages=torch.arange(5))
        gpu.attention(*(part.detach() for part in heads), paged, 0.1, softcap)
        cache = CacheWrite(*torch.empty(2, 8, 320, head_size, dtype=dtype), torch.arange(rows))
        query, key = (Heads(part.to(dtype), tensor(head_size), 1e-6) for part in heads[:2])
        angles = torch.empty(2, rows, head_size)
        gpu.attention_inputs(query, key, heads[2].to(dtype), *angles, cache)
        few = KeySpans(spans.bounds[:16], resident=True, max_length=4096, pages=paged.pages)  # their keys are split
        gpu.attention(heads[0][:, :16].detach(), cache.keys, cache.values, few, 0.1, softcap)
        gpu.linears(x[:16], [quantized] * 2, [bias] * 2)
        gpu.linears(x[:16], [weight, tensor(8, hidden)], [None] * 2)  # with an adapter of rank 8
        gpu.linear(x[:16], compact(fp8), bias)
        gpu.sample(logits, transform, Draws(*torch.ones(3, 1), torch.ones(1, dtype=torch.int64)))
        routes, experts = Routes(torch.zeros(rows, 2, dtype=torch.int64), 4), tensor(4, hidden, hidden)
        gpu.expert_linear(x[:16, None], experts.to(dtype), Routes(routes.choices[:16], 4))
        segments = Segments.of([Segment(0, rows)], torch.device("cpu"))
        recurrence = Recurrence(*(tensor(rows, count, 128, dtype=dtype) for count in (2, 2, 4)), *tensor(2, rows, 4))
        for delta in (True, False):
            gpu.linear_attention(recurrence, segments, torch.empty(2, 4, 128, 128), delta)
        gpu.causal_conv(gate, segments.taps(4)[1], tensor(4, hidden))
        for function in get_args(Elementwise):
            gpu.elementwise(gate, function)
        outputs = [
            gpu.weighted_sum(gpu.expert_linear(x[:, None], experts, routes), tensor(rows, 2)),
            gpu.router_softmax(tensor(rows, 128, dtype=dtype)),
            *gpu.linears(x, [quantized] * 2, [bias] * 2),
            gpu.linear(x, compact(fp8), bias),
            gpu.expert_linear(x[:, None], compact(mxfp4), routes),
            gpu.gated_linear(gate, gate, kind, weight, bias),
            gpu.norm(x, tensor(hidden), bias, 1e-6, center),
            *gpu.attention_inputs(query, key, heads[2].to(dtype), *angles, None)[:2],
            gpu.attention(*heads, spans, 0.1, softcap),
            gpu.token_logprobs(logits.clone(), torch.zeros(1, dtype=torch.int64), transform, 1.0),
            gpu.token_scores(logits.clone(), torch.zeros(1, dtype=torch.int64), transform, 1.0),
        ]
    torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])


CASES = {
    "qwen3": (torch.bfloat16, 1024, 128, 0.0, "silu", False),
    "gemma2": (torch.bfloat16, 2304, 256, 50.0, "gelu_tanh", False),
    "gpt2": (torch.bfloat16, 768, 64, 0.0, "gelu", True),
    "float32": (torch.float32, 1024, 128, 0.0, "silu", False),
}


def spilled_bytes(binary):
    """What each thread keeps in memory because its registers did not suffice."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def main(capability, *cases):
    target, run, found = GPUTarget("cuda", int(capability), 32), JITFunction.run, []
    pretence = {"get_current_target": lambda: target, "get_current_device": int, "get_current_stream": int}
    driver.set_active(SimpleNamespace(**pretence))

    def compile_only(kernel, *arguments, grid, warmup, **options):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
        ptx = compiled.asm["ptx"]
        found.append(
            {
                "kernel": f"{kernel.fn.__module__}.{kernel.fn.__name__}",
                "binary": len(compiled.asm["cubin"]),
                "shared": compiled.metadata.shared,
                "spilled": spilled_bytes(compiled.asm["cubin"]),
                "hopper_instructions": "wgmma" in ptx,
                "asynchronous_loads": "cp.async" in ptx,
                "tensor_cores": "tcgen05.mma" in ptx or ("mma" in ptx and ".bf16.bf16" in ptx),
                "operands_in_registers": "kWidth" in compiled.asm["ttgir"],
                "narrow_stores": "st.global.b16" in ptx,
                "atomics": "atom." in ptx or "\tred." in ptx,
            }
        )

    JITFunction.run = compile_only
    if int(capability) // 10 not in matmul.SAME_ORDER_WHEN_DECODED:  # it cannot tell that from CPU tensors
        matmul._decodes_first = lambda _: False
    for case in cases:
        launch_all(*CASES[case])
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
