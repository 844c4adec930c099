"""From a config to this rank's policy: check the model and the layout, and only then load the weights."""

import gc
import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tandem.config.model import ModelConfig
from tandem.config.schema import Config
from tandem.config.trainer import TrainerLayout
from tandem.errors import InputError, TandemError
from tandem.kernels.compact import raw, stored
from tandem.model import loading, lora
from tandem.model.base import with_lora
from tandem.model.gpu_support import compute_dtype
from tandem.model.image_inputs import Vision
from tandem.model.loaded import loaded
from tandem.model.parallel_policy import ParallelPolicy
from tandem.model.policy import Backend, Policy
from tandem.model.processor import Processor
from tandem.model.quantization import quantize, quantized_by
from tandem.model.recurrent import is_recurrent
from tandem.model.selfcheck import choose_backend, obstacle_to_images
from tandem.model.sharding.lazy import load_lazily
from tandem.model.sharding.limits import check_offload, check_quantized, check_tensor_degree
from tandem.model.sharding.placeholders import WeightReader, copy_modules, reader_of, value_of, weights_of
from tandem.model.sharding.weights import ShardedWeights, sharded_weights_of
from tandem.model.storage import Storage
from tandem.model.tower import Tower
from tandem.model.towers import pause_towers
from tandem.ranks import channel
from tandem.ranks.mesh import Mesh, mesh_of
from tandem.system import status
from tandem.types import Tokens, TrainRow, Tree

SECTIONS = {"model", "lora", "teacher", "rollout", "algorithm", "optimizer", "trainer", "generator", "run"}
TOLERANCE = 1e-3  # on a log-probability; a plan that does not fit the model is off by far more


def portable(config: Config) -> Config:
    """Return what every rank needs of the config, as plain values."""
    return Config.model_validate(config.model_dump(mode="json", include=SECTIONS, exclude_defaults=True))


def start_policy(
    config: Config, model: Any = None, *, serving: bool = False, frozen: bool = False, images: bool = False
) -> Policy:
    """Build this rank's policy, in the trainer's layout or in a server's. Every rank must call it.

    A given `model` is changed in place. A `frozen` one only ever scores tokens, so it is stored compactly. With
    `images` it gets a `vision`, or else its `obstacle_to_images` says why not.
    """
    section = "trainer"
    layout = config.trainer.parallel
    offload = config.trainer.cpu_offload
    storage = Storage()
    if serving or frozen:
        storage = Storage("all" if frozen else "frozen", compute_dtype(config.model, on_gpu=torch.cuda.is_available()))
    if serving:
        section = "generator"
        layout = TrainerLayout(tensor=config.generator.parallel.tensor)
        offload = False
    options = {"activation_checkpointing": config.trainer.activation_checkpointing and not serving}
    if layout.processes == 1:
        _check_given(config, model, offload)
        if model is None:
            stays_narrow = config.lora or config.model.quantize or serving or frozen
            model = load_lazily(config.model) if stays_narrow else loading.load_model(config.model)
        model = whole_model(_adapted(config, model, loading.training_device()), storage)
        backend = choose_backend(model, config.model, config.generator.cuda_graphs)
        obstacle = obstacle_to_images(model, backend) if images else None
        policy = Policy(model, backend, **options)
        policy.obstacle_to_images = obstacle
        return with_vision(policy, images and not obstacle)

    mesh = mesh_of(layout)
    key = f"{section}.parallel.tensor"
    with channel.agreed():
        _check_given(config, model, offload)
        architecture = loading.load_architecture(config.model) if model is None else model.config
        check_tensor_degree(key, layout.tensor, config.model.name, architecture)
        model = load_lazily(config.model) if model is None else model
        if layout.sequence > 1 and any(map(is_recurrent, model.modules())):
            raise InputError(
                f"trainer.parallel.sequence: {config.model.name} has recurrent layers, which read their tokens in "
                "order and so cannot be divided by tokens. Set it to 1; trainer.parallel.shard divides any model."
            )
        earlier = sharded_weights_of(model)
        model = earlier.model if earlier else _adapted(config, model)
        if quantized_by(model) and not serving:
            check_quantized(config.trainer)
    if not earlier:
        _take_rank_zeros_weights(model)
    trial = trial_model(earlier.skeleton, earlier.whole) if earlier else trial_model(model, weights_of(model))
    backend = _choose_backend(config, trial, mesh)
    obstacle = next(filter(None, mesh.from_ranks(obstacle_to_images(trial, backend) if images else None)), None)
    check_tensor_plan(key, config.model.name, trial, backend, mesh)
    model.config._attn_implementation = trial.config._attn_implementation
    del trial
    gc.collect()  # its modules hold cycles

    policy = ParallelPolicy(_divided(model, mesh, backend, storage, offload), backend, **options)
    (logprobs,) = policy.row_logprobs([_probe()], 1.0, 1).values()
    if not all(map(math.isfinite, logprobs)):
        message = f"model.name: the logits of {config.model.name} are not finite, so its weights may be damaged."
        raise channel.together(InputError(message))
    policy.tokens_processed = 0
    policy.obstacle_to_images = obstacle
    return with_vision(policy, images and not obstacle)


def with_vision(policy: Policy, sees: bool, *, adapters: bool = True) -> Policy:
    """Let a policy run its vision tower, if it is to see images. Every rank must call it."""
    if sees:
        policy.vision = Vision(Tower(policy.sharded, policy.backend.dtype, adapters=adapters))
    return policy


def processor_of(model: Any, config: ModelConfig) -> Processor:
    """Return a model's processor. One that a script has loaded without any gets the one that the config names."""
    record = loaded(model)
    record.processor = record.processor or Processor(config, model.config)
    return record.processor


def whole_model(model: Any, storage: Storage | None = None) -> Any:
    """Make a model ready to run in one process, reading any weights that were not loaded yet."""
    if sharded_weights_of(model):
        raise InputError("trainer.parallel: this model is divided over several ranks. Keep the layout that it has.")
    if not any(map(reader_of, model.parameters())):
        return loading.prepare(model, storage)
    with status.doing("reading the weights one by one"):
        return loading.prepare(model, storage, value_of)


def placed_like(policy: Policy, model: Any, storage: Storage, offload: bool) -> Policy:
    """Put another model in the same layout as a policy."""
    if policy.mesh.ranks == 1:
        return Policy(whole_model(model, storage), policy.backend)
    if not sharded_weights_of(model):
        _take_rank_zeros_weights(model)
    model.config._attn_implementation = policy.model.config._attn_implementation
    return ParallelPolicy(_divided(model, policy.mesh, policy.backend, storage, offload), policy.backend)


def trial_model(model: Any, weights: WeightReader) -> Any:
    """Copy a model for trial passes, at the price of one layer: each layer has the weights of the first like it."""
    shared: dict[tuple[str, torch.Size], nn.Parameter] = {}

    def first_like(name: str, weight: nn.Parameter) -> nn.Parameter:
        key = re.sub(r"\.\d+\.", ".", name, count=1), weight.shape
        if key not in shared:
            shared[key] = nn.Parameter(weights(name), weight.requires_grad)
        return shared[key]

    return copy_modules(model, first_like)


@torch.no_grad()
def check_tensor_plan(key: str, name: str, trial: Any, backend: Backend, mesh: Mesh) -> None:
    """Check that tensor parallelism preserves the log-probabilities of a prepared trial model. Destroys `trial`."""
    if mesh.tensor.size == 1:
        return
    backend = replace(backend, dtype=torch.float32)
    expected = Policy(trial, backend).logprobs([_probe()], 1.0)
    sharded = ShardedWeights(trial, Mesh(tensor=mesh.tensor, device=mesh.device))
    sharded.fill(weights_of(trial))
    with channel.agreed():
        try:
            error = float((ParallelPolicy(sharded, backend).logprobs([_probe()], 1.0) - expected).abs().max())
            obstacle = None if error <= TOLERANCE else f"its log-probabilities changed by {error:.1e}"
        except (IndexError, RuntimeError, TypeError, ValueError) as failure:
            obstacle = f"a trial pass raised {type(failure).__name__}: {failure}"
        sharded.empty()
        if obstacle:
            raise InputError(f"{key}: {name} cannot be divided by its tensor-parallel plan: {obstacle}. Set it to 1.")


def _choose_backend(config: Config, trial: Any, mesh: Mesh) -> Backend:
    with channel.agreed():
        backend = choose_backend(loading.prepare(trial), config.model, config.generator.cuda_graphs)
        if mesh.sequence.size > 1 and not backend.packed:
            raise InputError(
                f"trainer.parallel.sequence: {config.model.name} ({trial.config.model_type}) runs unpacked, on its own "
                "attention, which cannot be divided by tokens. Set it to 1."
            )
    if len(set(mesh.from_ranks(repr((backend.kernels.EXACT, backend.packed, backend.transform, backend.dtype))))) > 1:
        message = "The ranks found different ways to run the model. Give them the same software and kind of device."
        raise channel.together(TandemError(message))
    return backend


def _divided(model: Any, mesh: Mesh, backend: Backend, storage: Storage, offload: bool) -> ShardedWeights:
    sharded = sharded_weights_of(model)
    if sharded is None:
        sharded = ShardedWeights(model.eval(), mesh)
        sharded.fill(weights_of(model), storage, offload=offload, compute_type=backend.dtype)
        mesh.from_ranks(None)  # one rank's disk may be slower than a collective's time-out allows
    elif sharded.mesh is not mesh:
        message = "trainer.parallel: this model is already divided in another layout, or over ranks that have ended."
        raise channel.together(InputError(f"{message} Save it, and load it anew."))
    return sharded


def _check_given(config: Config, model: Any, offload: bool) -> None:
    if offload:
        check_offload(config.trainer)
    if model is not None and any(weight.is_inference() for weight in model.parameters()):
        raise InputError("model: it was made under torch.inference_mode, so it has no gradients. Load it outside that.")


def _adapted(config: Config, model: Any, device: torch.device | None = None) -> Any:
    """Quantize the model and add adapters, where the config asks for what it does not have yet."""
    processor_of(model, config.model)
    pause_towers(model, config.model.train_vision)
    model = quantize(model, config.model, loading.training_device())
    if not config.lora or lora.has_adapters(model):
        return model
    return with_lora(model, config.lora, config.run.seed, device, train_vision=config.model.train_vision)


def _take_rank_zeros_weights(model: Any) -> None:
    """Copy rank 0's weights to the other ranks, because a script may have made its model without a seed."""
    weights = {name: raw(stored(weight)) for name, weight in model.named_parameters() if not reader_of(weight)}
    present = {name: [weight.shape, str(weight.dtype)] for name, weight in weights.items()}
    first, *others = channel.exchange(present)
    if any(other != first for other in others):
        raise channel.together(InputError("model: the ranks were given different models. Give each the same."))
    for weight in weights.values():
        if isinstance(weight, nn.Parameter):  # a compact one has memory of its own already
            weight.data = weight.detach().clone(memory_format=torch.contiguous_format)
        channel.announce_tensor(weight.detach())


def _probe() -> Tree:
    return [TrainRow(Tokens([3, 1, 4, 1, 5]), [9, 2, 6])]
