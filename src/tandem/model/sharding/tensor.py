"""Tensor parallelism, from the model's own plan.

Every planned layer is divided by its outputs. One that the plan would divide by its inputs gathers them instead, and
then its outputs. So no sum is ever split between ranks, and the results have the bits of one process.

A value that all ranks compute has, on each, only a share of its gradient. The gathers add the shares up on the way
back, and the optimizer does so for the weights that stay whole. So whatever the plan leaves out stays correct.
"""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

from tandem.model.lora import without_wrapper
from tandem.ranks.mesh import Axis

# For each style of transformers: whether the layer's input arrives divided, and whether its output must be whole.
STYLES = {
    "colwise": (False, False),
    "colwise_gather_output": (False, True),
    "rowwise": (True, True),
    "rowwise_split_input": (False, True),
}


def divide_layers(model: Any, axis: Axis) -> tuple[set[Tensor], set[nn.Module]]:
    """Add the gathers. Returns the parameters to divide by rows, and the layers that now have hooks."""
    model = without_wrapper(model)
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    styles = {module: model.tp_plan.get(re.sub(r"\b\d+\b", "*", name)) for name, module in model.named_modules()}
    styles[head] = None
    divided = set()
    hooked = set()
    if isinstance(embedding, nn.Embedding) and type(head) is nn.Linear:  # both or neither, as they may be tied
        styles[head] = "colwise_gather_output"
        _divide_vocabulary(embedding, axis)
        divided.add(embedding.weight)
    for module, style in styles.items():
        layer = module.get_base_layer() if hasattr(module, "get_base_layer") else module
        layer = getattr(layer, "original_module", layer)
        if style in STYLES and type(layer) is nn.Linear:
            divided |= {parameter for name, parameter in module.named_parameters() if "lora_A" not in name}
            gathers_input, gathers_output = STYLES[style]
            if gathers_input:
                module.register_forward_pre_hook(functools.partial(_gather_input, axis, layer.in_features))
            if gathers_output:
                module.register_forward_hook(functools.partial(_gather_output, axis, layer.out_features))
                hooked.add(module)
    return divided, hooked


def _gather_input(axis: Axis, width: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return axis.gather(inputs[0], -1, width)


def _gather_output(axis: Axis, width: int, _: nn.Module, __: Any, output: Tensor) -> Tensor:
    return axis.gather(output, -1, width)


def _divide_vocabulary(embedding: nn.Embedding, axis: Axis) -> None:
    rows = axis.chunk(embedding.num_embeddings)
    width = -(-embedding.num_embeddings // axis.size)
    padding = embedding.padding_idx
    embedding.padding_idx = padding - rows.start if padding is not None and padding in rows else None

    def look_up(ids: Tensor) -> Tensor:
        found = axis.stack(type(embedding).forward(embedding, (ids - rows.start).clamp(0, len(rows) - 1)))
        owners = torch.arange(axis.size, device=ids.device).view(-1, *[1] * ids.ndim) == ids // width
        return found.where(owners[..., None], 0.0).sum(0, dtype=found.dtype)

    vars(embedding)["forward"] = look_up
