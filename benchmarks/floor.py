"""The least time that a step could take: its necessary arithmetic, at the best rate of a matrix product."""

import time
from collections.abc import Sequence
from typing import Any

SHAPES = [(1152, 768, 768), (1152, 576, 1536), (2304, 1536, 1536)]  # rows, depth and columns


def operations(model: Any, groups: Sequence[Any]) -> int:
    """Of generation, the forward pass and the backward pass, which count 1, 1 and 2. Each prompt counts once."""
    config, head = model.config, model.get_output_embeddings().weight
    layers = (layer for layer in model.base_model.modules() if type(layer).__name__ in ("Linear", "Conv1D"))
    matrices = sum(layer.weight.numel() for layer in layers)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for_a_key = 2 * config.num_hidden_layers * config.num_attention_heads * head_size
    products = 0
    for group in groups:
        prompt, lengths = len(group.prompt.ids), [len(sample.ids) for sample in group.samples]
        keys_seen = [*range(1, prompt + 1), *(prompt + done for length in lengths for done in range(1, length))]
        products += len(keys_seen) * matrices + sum(keys_seen) * for_a_key + sum(lengths) * head.numel()
    return 4 * 2 * products


def best_rate(repeats: int = 15) -> float:
    """Operations per second in the fastest single product, of Tandem's or of PyTorch's, on matrices in the cache."""
    import torch

    from tandem.kernels.cpu.matmul import matmul

    rates = []
    for rows, depth, columns in SHAPES:
        a, b, c = torch.randn(rows, depth), torch.randn(depth, columns), torch.empty(rows, columns)
        for multiply in (matmul, torch.mm) * repeats:
            started = time.perf_counter()
            multiply(a, b, out=c)
            rates.append(2 * rows * depth * columns / (time.perf_counter() - started))
    return max(rates)
