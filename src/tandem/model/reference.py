"""The model that the KL penalty keeps the policy close to: the policy as it was before training."""

from typing import Any

from torch import nn

from tandem.kernels.compact import HALF_TYPES, compact, raw, stored
from tandem.kernels.quantized import Quantized
from tandem.model.build import placed_like, with_vision
from tandem.model.loaded import loaded
from tandem.model.lora import has_adapters
from tandem.model.parallel_policy import ParallelPolicy
from tandem.model.policy import Policy
from tandem.model.sharding.placeholders import copy_modules, lazy_parameter, reader_of
from tandem.model.sharding.weights import ShardedWeights
from tandem.model.storage import Storage, in_fewest_bits, store_weights


def reference_for(policy: Policy, model: Any = None, *, offload: bool = False, moves: bool = False) -> Policy:
    """The reference, in the policy's layout: `model` if given, else the policy with its adapters off, or a copy.

    One that `moves` towards the policy is stored in float32.
    """
    storage = Storage("none") if moves else Storage(rounded_to=policy.backend.dtype)
    if model is not None:
        loaded(model).processor = loaded(policy.model).processor
        return with_vision(placed_like(policy, model, storage, offload), policy.vision is not None)
    reference = _taken_from(policy, storage, offload)
    reference.vision = policy.vision  # a frozen tower gives both the same features
    return with_vision(reference, policy.trains_tower, adapters=False)


def _taken_from(policy: Policy, storage: Storage, offload: bool) -> Policy:
    model, backend, sharded = policy.model, policy.backend, policy.sharded
    if policy.mesh.divides_weights:
        if has_adapters(model):
            return ParallelPolicy(sharded, backend, adapters=False)
        copy = sharded.empty_copy(policy.mesh)
        copy.fill(
            lambda name: in_fewest_bits(sharded.whole(name)), storage, offload=offload, compute_type=backend.dtype
        )
        return ParallelPolicy(copy, backend)
    # Modules of its own, even where it shares the weights, so that it can run on another thread during an update.
    if has_adapters(model):
        model = copy_modules(model, lambda _, weight: weight)
    else:
        model = frozen_copy(model)
        store_weights(model, storage, None)
    if policy.mesh.ranks == 1:
        return Policy(model, backend, adapters=False)
    return ParallelPolicy(ShardedWeights(model, policy.mesh), backend, adapters=False)


def frozen_copy(model: Any) -> Any:
    """A copy of the model that takes no gradients, in 16 bits where that loses nothing. Lazy weights stay lazy."""

    def copied(_: str, weight: nn.Parameter) -> nn.Parameter:
        if read := reader_of(weight):
            return lazy_parameter(weight, read)
        values = stored(in_fewest_bits(weight))
        # Nothing writes to the memory of a compact weight, so the copy can share it.
        is_fixed = isinstance(values, Quantized) or (values is not weight and values.dtype in HALF_TYPES)
        return nn.Parameter(compact(values if is_fixed else raw(values).detach().clone()), requires_grad=False)

    return copy_modules(model, copied).requires_grad_(False)
