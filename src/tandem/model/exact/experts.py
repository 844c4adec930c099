"""Finds a `forward` for each part of a mixture of experts: its experts, its router and the block around them.

Experts are known by the interface that `transformers` gives them, which says how their stacked weights are laid out.
Their LoRA adapters stay unmerged: peft would add them into a copy of every expert at every step.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from tandem.kernels import Kernels
from tandem.kernels.interface import compute_type
from tandem.kernels.routes import Routes
from tandem.model.arithmetic import RouterArithmetic
from tandem.model.forward_pass import replay_length
from tandem.model.patching import with_attributes

INTERFACE = ("has_gate", "has_bias", "is_transposed", "down_proj")
ROUTER = re.compile(r"(Router|Gate|Gating)$")  # the end of its class's name


def expert_forwards(model: Any, kernels: Kernels) -> dict[nn.Module, Callable[..., Any]]:
    """Find a `forward` for each set of experts. On exact kernels, also for the code that routes tokens to them."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for block, experts in experts_of(model):
        for module in (experts, _unwrapped(experts)):  # the KL reference calls the second
            forwards[module] = functools.partial(_run_experts, kernels, module)
        if kernels.EXACT:
            forwards |= {module: functools.partial(_run_routing, kernels, module) for module in _routing_of(block)}
    return forwards


def experts_of(model: Any) -> list[tuple[nn.Module, nn.Module]]:
    """List each block that has experts, with the module that it calls for them."""
    children = ((block, child) for block in model.modules() if not _is_adapter(block) for child in block.children())
    return [(block, child) for block, child in children if all(hasattr(_unwrapped(child), name) for name in INTERFACE)]


def _routing_of(block: nn.Module) -> Iterator[nn.Module]:
    """Yield a block, its router with and without adapters, and the router's parts that are the model's own code."""
    yield block
    for child in block.children():
        router = _unwrapped(child)
        if ROUTER.search(type(router).__name__):
            yield from (child, router)
            yield from (part for part in router.children() if type(part).__module__ == type(router).__module__)


def _run_routing(kernels: Kernels, wrapped: nn.Module, /, *inputs: Any, **options: Any) -> Any:
    """A router's matrix is small, and its own code multiplies by it, so an adapter is added into it."""
    module = _unwrapped(wrapped)
    for adapter in _adapters(wrapped):
        change = kernels.linear(adapter.second, adapter.first.T, None) * adapter.scale
        rounded = getattr(module, adapter.name).to(compute_type(change))  # as a server may hold it
        module = with_attributes(module, {adapter.name: rounded + change})
    return RouterArithmetic.run(kernels, module, type(module).forward, *inputs, **options)


def _run_experts(
    kernels: Kernels, wrapped: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    experts = _unwrapped(wrapped)
    routes = Routes(top_k_index, len(experts.down_proj), resident=bool(replay_length()))
    adapters = list(_adapters(wrapped))

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        y = kernels.expert_linear(x, weight.mT if experts.is_transposed else weight, routes)
        for adapter in adapters:
            if adapter.name == name:
                narrow = kernels.expert_linear(x, adapter.first, routes)
                y = y + kernels.expert_linear(narrow * adapter.scale, adapter.second, routes)
        if experts.has_bias:
            y = y + kernels.embed(top_k_index, getattr(experts, f"{name}_bias"), None).to(y.dtype)
        return y

    def own(method: Callable[..., Tensor], x: Tensor, *more: Tensor) -> Tensor:
        """The model's own code, which takes one row for each route."""
        inputs = (x.flatten(0, 1), *more)
        rows = RouterArithmetic.run(kernels, experts, method, *inputs) if kernels.EXACT else method(experts, *inputs)
        return rows.view(*top_k_index.shape, rows.shape[1])

    if experts.has_gate:
        inner = own(type(experts)._apply_gate, project(hidden_states[:, None], "gate_up_proj"))
    else:
        inner = experts.act_fn(project(hidden_states[:, None], "up_proj"))
    outputs = project(inner, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        outputs = own(type(experts)._apply_post_expert_norm, outputs, top_k_index.flatten())
    return kernels.weighted_sum(outputs, top_k_weights).to(hidden_states.dtype)


class _Adapter(NamedTuple):
    """It adds `scale * second @ first` to the parameter `name`, taken as [outputs, inputs] or a stack of those."""

    name: str
    first: Tensor
    second: Tensor
    scale: float


def _is_adapter(module: nn.Module) -> bool:
    """Whether this is peft's wrapper for a parameter that belongs to no linear layer."""
    return hasattr(module, "parameter_name") and hasattr(module, "lora_A")


def _unwrapped(module: Any) -> Any:
    return module.get_base_layer() if _is_adapter(module) else module


def _adapters(wrapper: Any) -> Iterator[_Adapter]:
    """Yield the adapters that are in use. peft wraps a module once for each parameter."""
    while _is_adapter(wrapper):
        in_use = [] if wrapper.disable_adapters or wrapper.merged else wrapper.active_adapters
        for name in in_use:
            if name in wrapper.lora_A:
                yield _Adapter(wrapper.parameter_name, *_factors(wrapper, name), wrapper.scaling[name])
        wrapper = wrapper.base_layer


def _factors(wrapper: Any, name: str) -> tuple[Tensor, Tensor]:
    first = wrapper.lora_A[name].weight
    second = wrapper.lora_B[name].weight
    if wrapper.get_param().ndim == 2:
        return first, second
    first = first.unflatten(0, (wrapper.num_experts, -1))
    second = second.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1).contiguous()
    # Older versions of peft take every stack to be [experts, inputs, outputs].
    knows_the_layout = getattr(wrapper, "_did_swap_in_out_features", False) or wrapper.get_base_layer().is_transposed
    return (first, second) if knows_the_layout else (second.mT, first.mT)
