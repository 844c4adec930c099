"""Finds an exact `forward` for each module of a model, by what the module computes and not by the model's name."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.pytorch_utils import Conv1D

from tandem.kernels import Activation, Kernels, fuses, runs_on_device, stock
from tandem.model.arithmetic import ExactArithmetic
from tandem.model.deferred import deferred_norm
from tandem.model.exact.experts import expert_forwards
from tandem.model.exact.joining import Forward, adapter_forwards, with_joined_layers
from tandem.model.exact.rotary import RotaryTable, with_fused_rotation
from tandem.model.recurrent import recurrent_forwards

ALREADY_EXACT = (nn.Dropout, nn.Identity, nn.ReLU, nn.ModuleDict, nn.ModuleList, nn.ParameterDict)
ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu_tanh", "gelu")


def exact_forwards(
    model: Any, kernels: Kernels, context: int | None, inexact: tuple[type, ...] = ()
) -> dict[nn.Module, Forward]:
    """Find an exact `forward` for each module that needs one.

    A module without a substitute runs its own code. That is done with exact arithmetic, which may raise `Unsupported`,
    unless the module only passes tensors between its children and is of no `inexact` class.
    """
    forwards = {}
    mixtures = expert_forwards(model, kernels)
    recurrent = recurrent_forwards(model)
    inside_attention: set[nn.Module] = set()
    for module in model.modules():
        if forward := _substitute(module, kernels, context, module in inside_attention) or mixtures.get(module):
            forwards[module] = forward
            continue
        rotating = with_fused_rotation(type(module).forward, kernels)
        inside_attention.update(module.children() if rotating else ())
        computes = not any(True for _ in module.children()) or any(True for _ in module.parameters(recurse=False))
        if (computes or module in recurrent or isinstance(module, inexact)) and not isinstance(module, ALREADY_EXACT):
            method = recurrent.get(module) or rotating or type(module).forward
            forwards[module] = functools.partial(ExactArithmetic.run, kernels, module, method)
        elif rotating:
            forwards[module] = functools.partial(rotating, module)
    forwards |= adapter_forwards(model, kernels)
    return with_joined_layers(model, kernels, forwards) if fuses(kernels) else forwards


def _substitute(module: Any, kernels: Kernels, context: int | None, inside_attention: bool) -> Forward | None:
    name = type(module).__name__
    forward = type(module).forward
    if forward is nn.Linear.forward:
        return lambda x: kernels.linear(x, module.weight, module.bias)
    if forward is Conv1D.forward:
        return lambda x: kernels.linear(x, module.weight.T, module.bias)
    if name.endswith("RotaryEmbedding"):
        # A GPU computes each element alone, so it needs no table, which would have to ask it for the positions.
        return module.forward if runs_on_device(kernels) else RotaryTable(module, context)
    if isinstance(module, nn.Embedding):
        return functools.partial(_embed, kernels, module.forward)
    if name.endswith("Norm"):
        defers = inside_attention and fuses(kernels)
        return _norm(module, functools.partial(deferred_norm, kernels) if defers else kernels.norm)
    if "Norm" in name:
        return _gated_norm(module, kernels)
    if _same_code(forward, LlamaMLP.forward) and (mlp := _gated_mlp(module, kernels)):
        return mlp
    if kind := _activation_kind(module):
        return lambda x: kernels.activate(x, kind)
    return None


def _gated_mlp(module: Any, kernels: Any) -> Forward | None:
    kind = _activation_kind(module.act_fn)
    down = module.down_proj
    if not kind:
        return None
    if type(down) is nn.Linear and not fuses(kernels):
        return lambda x: kernels.gated_linear(module.gate_proj(x), module.up_proj(x), kind, down.weight, down.bias)
    # Through the last layer's module, so that adapters and tensor parallelism round alike.
    return lambda x: down(kernels.gated(module.gate_proj(x), module.up_proj(x), kind))


def _same_code(first: Any, second: Any) -> bool:
    codes = [getattr(function, "__code__", None) for function in (first, second)]
    return all(getattr(codes[0], part, None) == getattr(codes[1], part) for part in ("co_code", "co_names"))


@torch.no_grad()
def _activation_kind(module: nn.Module) -> Activation | None:
    if "activation" not in type(module).__module__ or any(True for _ in module.parameters()):
        return None
    x = torch.cat([torch.linspace(-6, 6, 49), torch.tensor([-1e3, 1e3])])
    return next(
        (kind for kind in ACTIVATIONS if torch.allclose(module(x.clone()), stock.activate(x, kind), atol=1e-6)), None
    )


@torch.no_grad()
def _norm(module: Any, kernel: Callable[..., Tensor]) -> Forward | None:
    has_weight, has_bias = (getattr(module, name, None) is not None for name in ("weight", "bias"))
    eps = _epsilon(module)
    if eps is None or len(list(module.parameters())) != has_weight + has_bias:
        return None
    x, probe, expected = _probe_norm(module, inputs=1)
    # RMS or layer norm, scaled by the weight or, as in Gemma, by one more.
    for center, offset in itertools.product((False, True), (0, 1)):
        weight = probe.get("weight", torch.zeros_like(x[0])) + offset
        if _close(stock.norm(x, weight, probe.get("bias"), eps, center), expected):
            break
    else:
        return None

    def forward(x: Tensor) -> Tensor:
        if not has_weight:
            return kernel(x, torch.ones(x.shape[-1], device=x.device), None, eps, center)
        return kernel(x, module.weight + 1 if offset else module.weight, module.bias if has_bias else None, eps, center)

    return forward


@torch.no_grad()
def _gated_norm(module: Any, kernels: Kernels) -> Forward | None:
    """Recognize the RMS norms of recurrent layers, which apply a gate after the norm or before it."""
    eps = _epsilon(module)
    if eps is None or [name for name, _ in module.named_parameters()] != ["weight"]:
        return None

    def gate_last(kernels: Kernels, weight: Tensor, x: Tensor, gate: Tensor) -> Tensor:
        return kernels.norm(x, weight, None, eps, False) * kernels.activate(gate, "silu")

    def gate_first(kernels: Kernels, weight: Tensor, x: Tensor, gate: Tensor) -> Tensor:
        return kernels.norm(x * kernels.activate(gate, "silu"), weight, None, eps, False)

    x, probe, expected = _probe_norm(module, inputs=2)
    form = next(
        (form for form in (gate_last, gate_first) if _close(form(stock, probe["weight"], x, x), expected)), None
    )
    return form and (lambda x, gate: form(kernels, module.weight, x, gate))


def _epsilon(norm: Any) -> float | None:
    is_vector = all(weight.ndim == 1 for weight in norm.parameters())
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None)) if is_vector else None


def _probe_norm(norm: nn.Module, inputs: int) -> tuple[Tensor, dict[str, Tensor], Tensor | None]:
    """Call a norm on known rows and weights. Returns those and its result, which is None if it takes other inputs."""
    like = next(norm.parameters(), torch.empty(16))
    x = torch.linspace(-1, 3, len(like), device=like.device) * torch.tensor([[1.0], [1e-3]], device=like.device)
    probe = {name: 1 + x[0] for name, _ in norm.named_parameters()}  # its own may be zeros, which match anything
    try:
        return x, probe, torch.func.functional_call(norm, probe, (x,) * inputs)
    except (TypeError, RuntimeError):
        return x, probe, None


def _close(found: Tensor, expected: Tensor | None) -> bool:
    return expected is not None and torch.allclose(found, expected, atol=1e-4)


def _embed(kernels: Kernels, forward: Forward, *inputs: Any, **options: Any) -> Tensor:
    """Through the module's own `forward`, which may scale the rows or shift the ids."""
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    with _EmbeddingBy(kernels):
        return forward(*inputs, **options)


class _EmbeddingBy(TorchFunctionMode):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.embedding:
            return function(*args, **kwargs or {})
        ids, weight = args
        return self.kernels.embed(ids, weight, kwargs["padding_idx"])
