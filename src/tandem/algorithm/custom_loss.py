"""Loads a user's own loss, and tries it out before the run depends on it."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tandem.algorithm.losses import LOSSES, Loss, LossInputs, Statistics, per_token, policy_loss
from tandem.algorithm.updates import UpdateSize
from tandem.config.schema import AlgorithmConfig
from tandem.errors import InputError
from tandem.system.user_code import load_object

TRIAL_LENGTHS = (5, 2, 3)
TRIAL_ADVANTAGES = (1.2, -0.8, 0.3)


def loss_for(config: AlgorithmConfig, has_token_advantages: bool = False) -> Loss:
    """Return the loss that `algorithm.loss` names. Raises InputError if a user's own cannot be used."""
    if not config.has_custom_loss:
        return LOSSES[config.loss]
    try:
        function = load_object(config.loss)
    except InputError as error:
        raise InputError(f"algorithm.loss: {error}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"algorithm.loss: importing {config.loss} raised {error!r}. Correct that file.") from error
    loss = Loss(lambda ratio, inputs, config: _terms(function, ratio, inputs, config), per_token)
    _try_out(loss, config, has_token_advantages)
    return loss


def _terms(
    function: Callable[..., Any], ratio: Tensor, inputs: LossInputs, config: AlgorithmConfig
) -> tuple[Tensor, Statistics]:
    try:
        result = function(ratio, inputs, config)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        called = place.filename != __file__
        fix = f"See {place.filename}, line {place.lineno}." if called else "It should take (ratio, inputs, config)."
        raise InputError(f"algorithm.loss: {config.loss} raised {error!r}. {fix}") from error
    has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    losses, metrics = result if has_metrics else (result, {})
    for values in (losses, *metrics.values()):
        if not isinstance(values, Tensor) or values.shape not in (ratio.shape, inputs.lengths.shape):
            found = f"a tensor of shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise InputError(
                f"algorithm.loss: {config.loss} returned {found}. Return a loss for each token, as [samples, tokens], "
                "and optionally a dict of metrics in that shape. Tandem masks and averages them."
            )
    return losses.expand_as(ratio), {f"loss/{name}": values for name, values in metrics.items()}


@torch.inference_mode(False)
@torch.enable_grad()
def _try_out(loss: Loss, config: AlgorithmConfig, has_token_advantages: bool) -> None:
    """A loss that looks across samples would silently change with the micro-batches and the devices."""
    config = config.model_copy(update={"entropy_coef": 0.0, "off_policy_mask_threshold": None})
    lengths = torch.tensor(TRIAL_LENGTHS)[:, None]
    advantages = torch.tensor(TRIAL_ADVANTAGES, dtype=torch.float64)[:, None]
    mask = torch.arange(max(TRIAL_LENGTHS)) < lengths
    values = torch.rand(4, *mask.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * mask
    tokens = sum(TRIAL_LENGTHS)
    size = UpdateSize(len(mask), tokens, max(TRIAL_LENGTHS), tokens, len(mask), tokens)

    def gradient(rows: slice) -> Tensor:
        scores = values[:2].clone().requires_grad_()
        surprise, entropy, old, reference = torch.cat([scores, values[2:]])[:, rows, : int(lengths[rows].max())]
        own_mask = mask[rows, : surprise.shape[1]]
        credit = advantages[rows] * old if has_token_advantages else advantages[rows]
        inputs = LossInputs(
            -surprise, -old, -reference if config.beta else None, credit, own_mask, size, entropy=entropy
        )
        total, _ = policy_loss(loss, inputs, config)
        if not total.requires_grad:
            raise InputError(
                f"algorithm.loss: {config.loss} has no gradient. Compute it from ratio or inputs.logprobs."
            )
        return torch.autograd.grad(total, scores)[0].where(mask, 0.0)

    together = gradient(slice(None))
    apart = torch.stack([gradient(slice(row, row + 1)) for row in range(len(mask))]).sum(0)
    if not torch.allclose(together, apart, rtol=1e-4, atol=1e-7, equal_nan=True):
        raise InputError(
            f"algorithm.loss: what {config.loss} gives a sample depends on the other samples, on padding or on chance, "
            "so it would change with the micro-batches. Reduce only along a row, under inputs.mask, and take totals "
            "from inputs.size."
        )
