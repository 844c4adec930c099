"""Chooses how to run a model: the fastest way that gives the same answers as unmodified `transformers`."""

import logging
import os
import textwrap
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
import transformers
from torch import Tensor

from tandem.config.model import ModelConfig
from tandem.errors import InputError, TandemError, Unsupported
from tandem.kernels import Kernels, LogitTransform, flash, runs_on_device, stock
from tandem.model.gpu_support import compute_dtype, is_before_ampere, without_tf32
from tandem.model.image_trial import check_with_image, image_arguments
from tandem.model.loaded import loaded
from tandem.model.policy import Backend
from tandem.model.processor import image_token_of
from tandem.model.product_trials import check_bfloat16_products
from tandem.model.trials import (
    check_against_transformers,
    check_on_device,
    transformers_logits,
    trial_policy,
    weights_to_watch,
    with_inexact_modules,
)
from tandem.system import status
from tandem.system.heavy_imports import heavy_imports
from tandem.types import TrainRow, Tree, flatten

logger = logging.getLogger(__name__)

SLOW_IN_FOUR_BITS = " They decode every 4-bit matrix for every token, so generation will be many times slower."
NO_COMPILER = (
    "model.kernels: the exact GPU kernels need a C compiler and Python's headers, with which Triton builds its "
    'launcher. Install them, as by `apt-get install gcc python3-dev`, or set it to "stock" to run without exactness.'
)


@status.doing("checking the model against transformers")
def choose_backend(model: Any, config: ModelConfig, cuda_graphs: bool = True) -> Backend:
    """Try exact kernels, then stock ones, then stock ones without packing. Says once what was given up, and why."""
    on_gpu = next(model.parameters()).is_cuda
    is_old_gpu = on_gpu and is_before_ampere()
    dtype = compute_dtype(config, on_gpu=on_gpu)
    as_on_gpu = on_gpu or os.environ.get("TRITON_INTERPRET") == "1"  # Triton's interpreter runs its kernels on a CPU
    watched = weights_to_watch(model)
    obstacles: list[str] = []
    try:
        with _probing(model), _trial():
            plain = Backend(stock, True, _without_images(_find_logit_transform(model), model), dtype, cuda_graphs)
            backends = [plain, replace(plain, packed=False)]
            if as_on_gpu and dtype == torch.bfloat16 and not is_old_gpu:
                backends.insert(0, replace(plain, kernels=flash))
            wants_exact = config.kernels == "exact" or (config.kernels == "auto" and not is_old_gpu)
            if wants_exact and (exact := _exact_kernels(as_on_gpu, obstacles)):
                backends.insert(0, replace(plain, kernels=exact))
            backend = _first_that_passes(model, watched, backends, obstacles)
    except Unsupported as reason:
        raise InputError(
            f"model.name: {config.name} ({type(model).__name__}) cannot be run correctly: {reason}. "
            "Choose a decoder-only language model."
        ) from None
    if config.kernels == "exact" and not backend.kernels.EXACT:
        raise InputError(f'model.kernels: {config.name} cannot run on exact kernels: {obstacles[0]}. Set it to "auto".')
    if is_old_gpu:
        logger.warning(_old_gpu_notice(backend))
    if obstacles:
        logger.warning(
            f"{config.name} runs {'' if backend.packed else 'unpacked, '}on stock operations: "
            f"{'; '.join(dict.fromkeys(obstacles))}. "
            "Results will vary with batch shape and threads; logprob_gap/max reports the difference."
            + (SLOW_IN_FOUR_BITS if config.quantize else "")
        )
    return backend


@status.doing("checking the model with an image")
def obstacle_to_images(model: Any, backend: Backend) -> str | None:
    """Say why the model cannot be shown images on this backend. None if it can."""
    if obstacle := loaded(model).processor.obstacle:
        return obstacle
    try:
        with _probing(model), _trial():
            check_with_image(model, backend)
    except Unsupported as reason:
        return f"{type(model).__name__} cannot be run correctly with images: {reason}. Choose another model."
    except InputError as error:
        return str(error)
    return None


def transformers_logprobs(model: Any, trees: Sequence[Tree], temperature: float) -> dict[TrainRow, list[float]]:
    """Compute each row's log-probabilities with the unmodified model, run on that row alone."""
    found = {}
    for row in flatten(trees):
        logprobs = (transformers_logits(model, row, **image_arguments(model, row.whole)) / temperature).log_softmax(-1)
        found[row] = row.where_sampled(logprobs[range(len(row.ids)), row.ids].tolist())
    return found


def _old_gpu_notice(backend: Backend) -> str:
    major, minor = torch.cuda.get_device_capability()
    lack = f"The {torch.cuda.get_device_name()} (compute capability {major}.{minor}) has no tensor cores for bfloat16"
    if backend.kernels.EXACT or backend.dtype == torch.bfloat16:
        return f'{lack}, so this run will be slow. Set model.dtype and model.kernels to "auto" for what is fast on it.'
    return (
        f"{lack}, so the model runs in float32 on stock operations. "
        "Results will vary with batch shape; logprob_gap/max reports the difference."
    )


def _exact_kernels(on_gpu: bool, obstacles: list[str]) -> Kernels | None:
    """Import the exact kernels, only now: Numba is slow to load, and a CPU needs no Triton."""
    if on_gpu:
        try:
            from tandem.kernels import gpu
        except ImportError as error:
            obstacles.append(f"the exact GPU kernels need Triton ({error})")
            return None
        return gpu
    with heavy_imports():
        from tandem.kernels import cpu

    return cpu


def _first_that_passes(model: Any, watched: list[Tensor], backends: list[Backend], obstacles: list[str]) -> Backend:
    for backend in backends:
        try:
            with _trial(packed=backend.packed):
                backend = with_inexact_modules(model, backend) if backend.kernels.EXACT else backend
                check_against_transformers(trial_policy(model, replace(backend, dtype=torch.float32)))
                if runs_on_device(backend.kernels):
                    with status.doing("compiling and checking the GPU kernels"):
                        check_on_device(trial_policy(model, backend), watched)
                elif backend.kernels.EXACT and backend.dtype == torch.bfloat16:
                    check_bfloat16_products(backend.kernels)
            return backend
        except Unsupported as reason:
            obstacles.append(str(reason))
    raise Unsupported(obstacles[-1])


@contextmanager
def _trial(*, packed: bool = False) -> Iterator[None]:
    """Turn any error of the model's, or of a compiler's, into `Unsupported`. A lack of memory is not the model's."""
    try:
        yield
    except (Unsupported, TandemError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if any(frame.f_globals.get("__name__") == "triton.runtime.build" for frame in frames):
            raise InputError(NO_COMPILER) from error
        reason = f"a trial pass raised {textwrap.shorten(repr(error), 300)}"
        if not _cuda_still_works():
            raise TandemError(
                f'The GPU cannot be used after the start-up check: {reason}. Try model.kernels = "stock", and if that '
                'fails too, model.dtype = "float32".'
            ) from error
        if packed and (part := _failing_part(frames)):
            reason = f"its {part} needs one sample at a time, with the masks and the cache of transformers"
        raise Unsupported(reason) from error


def _failing_part(frames: list[FrameType]) -> str | None:
    """Name the module whose own code raised an error. None if it was raised in Tandem's code, or in a compiler."""
    for frame in reversed(frames):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "transformers" and isinstance(module := frame.f_locals.get("self"), torch.nn.Module):
            return type(module).__name__
        if package not in ("torch", "transformers") and frame.f_code.co_name != "__torch_function__":
            return None
    return None


def _cuda_still_works() -> bool:
    """After an illegal access every later call fails too, so no other way of running the model could pass."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _find_logit_transform(model: Any) -> LogitTransform:
    """Put known values in place of the head's output, and see what the model makes of them."""
    head = model.get_output_embeddings()
    if head is None:
        raise Unsupported("it has no language-model head")
    given: list[Tensor] = []

    def substitute(_: Any, __: Any, output: Tensor) -> Tensor:
        given.append(torch.linspace(-60, 60, output.shape[-1], device=output.device))
        given[0][:2] = given[0].new_tensor([2.0**-20, 2.0**40])
        return given[0].expand_as(output).clone()

    with head.register_forward_hook(substitute):
        ids = torch.zeros(1, 2, dtype=torch.int64, device=model.device)
        logits = model(input_ids=ids, use_cache=False).logits[0, 0]
    if not given:
        raise Unsupported("it does not call its language-model head")
    slope = float(logits[0]) * 2.0**20
    ceiling = float(logits[1])
    transform = LogitTransform(float(f"{slope:.6g}"), ceiling) if ceiling < 2.0**20 else LogitTransform(slope)
    if logits.shape != given[0].shape or not torch.allclose(transform(given[0]), logits, rtol=1e-5, atol=1e-5):
        raise Unsupported("it changes its logits in a way that is neither a scale nor a soft cap")
    return transform


def _without_images(transform: LogitTransform, model: Any) -> LogitTransform:
    """Keep the placeholder for images out of every draw. Beside a real image, the model could not read it."""
    placeholder = image_token_of(model.config)
    if placeholder is None or placeholder >= model.config.get_text_config().vocab_size:
        return transform
    return replace(transform, never_drawn=placeholder)


@contextmanager
def _probing(model: Any) -> Iterator[None]:
    """Turn off dropout, the weights' gradients, TF32, and the advice of `transformers` on kernels that no run uses."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.eval().requires_grad_(False)
    try:
        with without_tf32():
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        for parameter in trainable:
            parameter.requires_grad_(True)
