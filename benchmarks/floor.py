"""The least time that a step could take: its necessary arithmetic, at the best rate of a matrix product."""

import functools
import time
from collections.abc import Sequence
from typing import Any

SHAPES = [(1152, 768, 768), (1152, 576, 1536), (2304, 1536, 1536)]  # rows, depth and columns


def operations(model: Any, groups: Sequence[Any]) -> int:
    """Of generation, the forward pass and the backward pass, which count 1, 1 and 2. Each prompt counts once.

    The backward pass of a frozen weight counts 1.
    """
    config, head = model.config.get_text_config(), model.get_output_embeddings().weight
    layers = (layer for layer in model.base_model.modules() if type(layer).__name__ in ("Linear", "Conv1D"))
    weights = {layer.weight for layer in layers}  # peft's wrapper shows the weight of its base layer again
    matrices = sum(_passes(weight) * weight.numel() for weight in weights)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for_a_key = 4 * 2 * config.num_hidden_layers * config.num_attention_heads * head_size
    for_logits = _passes(head) * head.numel()
    products = 0
    for group in groups:
        prompt, lengths = len(group.prompt.ids), [len(sample.ids) for sample in group.samples]
        keys_seen = [*range(1, prompt + 1), *(prompt + done for length in lengths for done in range(1, length))]
        sampled = sum(sample.length for sample in group.samples)
        products += len(keys_seen) * matrices + sum(keys_seen) * for_a_key + sampled * for_logits
    return 2 * products


def _passes(weight: Any) -> int:
    return 4 if weight.requires_grad else 3


def best_rate(dtype: str = "float32", repeats: int = 15) -> float:
    """Operations per second in the fastest single product, of Tandem's or of PyTorch's, on matrices in the cache."""
    import torch

    from tandem.kernels.cpu.matmul import matmul

    rates = []
    for rows, depth, columns in SHAPES:
        a, b, c = torch.randn(rows, depth), torch.randn(depth, columns), torch.empty(rows, columns)
        low_a, low_b, low_c = (matrix.to(getattr(torch, dtype)) for matrix in (a, b, c))
        ours = functools.partial(matmul, a, low_b, out=c, dtype=low_b.dtype)
        for multiply in (ours, functools.partial(torch.mm, low_a, low_b, out=low_c)) * repeats:
            started = time.perf_counter()
            multiply()
            rates.append(2 * rows * depth * columns / (time.perf_counter() - started))
    return max(rates)
