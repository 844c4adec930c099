"""Runs linear layers that share an input as one product: query, key and value; gate and up; a layer and its adapter.

The model's own code still calls each layer. The first call computes them all, and a later one takes its result only if
it was given the very same tensor.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tandem.kernels import FusingKernels, Kernels, fuses

Forward = Callable[..., Any]

SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def with_joined_layers(
    model: nn.Module, kernels: FusingKernels, forwards: dict[nn.Module, Forward]
) -> dict[nn.Module, Forward]:
    """Return `forwards`, with those of the layers that can be joined, and of the modules that call them."""
    forwards = dict(forwards)
    taken: set[nn.Module] = set()
    for caller, layers in _candidates(model):
        if len(layers) > 1 and taken.isdisjoint(layers):
            taken.update(layers)
            joined = _JoinedLayers(layers, kernels)
            forwards |= {layer: functools.partial(joined.linear, layer) for layer in layers}
            forwards[caller] = functools.partial(joined.during, forwards.get(caller, caller.forward))
    return forwards


class _JoinedLayers:
    def __init__(self, layers: list[nn.Linear], kernels: FusingKernels) -> None:
        self.layers = layers
        self.kernels = kernels
        self._expects_input = False
        self._input: Tensor | None = None
        self._outputs: dict[nn.Linear, Tensor] = {}

    def during(self, forward: Forward, *inputs: Any, **options: Any) -> Any:
        """Run the `forward` that calls the layers. No result outlasts it."""
        self._expects_input = True
        try:
            return forward(*inputs, **options)
        finally:
            self._expects_input = False
            self._input = None
            self._outputs = {}

    def linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        if self._expects_input:
            self._expects_input = False
            self._input = x
            weights = [each.weight for each in self.layers]
            biases = [each.bias for each in self.layers]
            self._outputs = dict(zip(self.layers, self.kernels.linears(x, weights, biases), strict=True))
        if x is self._input and layer in self._outputs:
            return self._outputs.pop(layer)
        return self.kernels.linear(x, layer.weight, layer.bias)


def _candidates(model: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Linear]]]:
    """Layers that are likely to get the same input, each time with the module that calls them. Outer ones first."""
    for module in model.modules():
        for names in SIBLINGS:
            yield module, [layer for name in names for layer in _readers(getattr(module, name, None))]
        yield module, _readers(module)


def _readers(module: Any) -> list[nn.Linear]:
    """The linear layers that get the module's input. Not those with a hook, which could change their weights first."""
    layers = [module.base_layer, *module.lora_A.values()] if _is_lora(module) else [module]
    return [layer for layer in layers if type(layer) is nn.Linear and not layer._forward_pre_hooks]


def _is_lora(module: Any) -> bool:
    """Whether it is a linear layer with plain LoRA, and not DoRA or another variant."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear") and not module.lora_variant


def adapter_forwards(model: nn.Module, kernels: Kernels) -> dict[nn.Module, Forward]:
    """Find a `forward` for each linear layer with plain LoRA. It has the bits of peft's, with fewer temporaries."""
    return {layer: functools.partial(_adapted, layer, fuses(kernels)) for layer in filter(_is_lora, model.modules())}


def _adapted(layer: Any, in_few_launches: bool, x: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, x)
    result = layer.base_layer(x)
    for name in layer.active_adapters:
        if name in layer.lora_A:
            narrow = layer.lora_A[name](x)
            second = layer.lora_B[name]
            scaling = layer.scaling[name]
            if math.frexp(scaling)[0] != 0.5:  # only a power of two gives the same bits wherever it is applied
                result = result + second(narrow) * scaling
            elif in_few_launches or second.bias is not None:
                result = torch.add(result, second(narrow), alpha=scaling)
            else:
                update = second(narrow * scaling)
                result = update.add_(result) if update._base is None else update + result  # a hook may give a view
    return result
