"""Finds an exact `forward` for each module of a model, by what the module computes and not by the model's name."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.pytorch_utils import Conv1D

from tandem.errors import Unsupported
from tandem.kernels import Activation, Kernels, fuses, runs_on_device, stock
from tandem.model.deferred import deferred_norm
from tandem.model.exact.experts import expert_forwards
from tandem.model.exact.joining import Forward, with_joined_layers
from tandem.model.exact.rotary import RotaryTable, with_fused_rotation

ALREADY_EXACT = (nn.Dropout, nn.Identity, nn.ReLU, nn.ModuleDict, nn.ModuleList, nn.ParameterDict)
ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu_tanh", "gelu")


def exact_forwards(model: Any, kernels: Kernels, context: int | None) -> dict[nn.Module, Forward]:
    """Find an exact `forward` for each module that needs one.

    Raises `Unsupported` for a module that has weights or does arithmetic of its own, and has no substitute. Outside the
    text decoder, as in a vision tower, such a module is refused only if it is called.
    """
    forwards = {}
    text_modules = set(model.get_decoder().modules())
    mixtures = expert_forwards(model, kernels)
    inside_attention: set[nn.Module] = set()
    for module in model.modules():
        forward = _substitute(module, kernels, context, module in inside_attention) or mixtures.get(module)
        computes = not any(True for _ in module.children()) or any(True for _ in module.parameters(recurse=False))
        if forward is not None:
            forwards[module] = forward
        elif computes and not isinstance(module, ALREADY_EXACT):
            forwards[module] = functools.partial(_refuse, module)
            if module in text_modules:
                _refuse(module)
        elif rotating := with_fused_rotation(type(module).forward, kernels):
            forwards[module] = functools.partial(rotating, module)
            inside_attention.update(module.children())
    return with_joined_layers(model, kernels, forwards) if fuses(kernels) else forwards


def _refuse(module: nn.Module, *_: Any, **__: Any) -> NoReturn:
    raise Unsupported(f"no exact kernel covers its {type(module).__name__}")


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
    if _same_code(forward, LlamaMLP.forward) and (mlp := _gated_mlp(module, kernels)):
        return mlp
    if kind := _activation_kind(module):
        return lambda x: kernels.activate(x, kind)
    return None


def _gated_mlp(module: Any, kernels: Kernels) -> Forward | None:
    kind = _activation_kind(module.act_fn)
    down = module.down_proj
    if kind and fuses(kernels):  # through the last layer's module, so that adapters and tensor parallelism round alike
        return lambda x: down(kernels.gated(module.gate_proj(x), module.up_proj(x), kind))
    if kind and type(down) is nn.Linear:
        return lambda x: kernels.gated_linear(module.gate_proj(x), module.up_proj(x), kind, down.weight, down.bias)
    return None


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
    weight = getattr(module, "weight", None)
    has_bias = getattr(module, "bias", None) is not None
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is None or weight.ndim != 1 or eps is None or len(list(module.parameters())) != 1 + has_bias:
        return None
    x = torch.linspace(-1, 3, len(weight), device=weight.device) * torch.tensor([[1.0], [1e-3]], device=weight.device)
    probe = {name: 1 + x[0] for name, _ in module.named_parameters()}  # its own may be zeros, which match anything
    try:
        expected = torch.func.functional_call(module, probe, x)
    except TypeError:  # it takes more inputs
        return None
    # RMS or layer norm, scaled by the weight or, as in Gemma, by one more.
    for center, offset in itertools.product((False, True), (0, 1)):
        if torch.allclose(stock.norm(x, probe["weight"] + offset, probe.get("bias"), eps, center), expected, atol=1e-4):
            break
    else:
        return None
    return lambda x: kernel(
        x, module.weight + 1 if offset else module.weight, module.bias if has_bias else None, eps, center
    )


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
