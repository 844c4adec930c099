"""What a GPU and its driver can do, and the settings that Tandem needs while it runs on one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tandem.config.model import ModelConfig
from tandem.config.schema import Config
from tandem.errors import TandemError

AMPERE = (8, 0)  # the first compute capability with tensor cores for bfloat16
OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


def is_before_ampere() -> bool:
    """Whether this process has a GPU on which bfloat16 and the exact kernels would be slow, such as a T4 or a V100."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability() < AMPERE


def compute_dtype(config: ModelConfig, *, on_gpu: bool) -> torch.dtype:
    """The type in which this process multiplies matrices, with `auto` resolved."""
    return getattr(torch, config.dtype_on(gpu=on_gpu and not is_before_ampere()))


def as_run_here(config: Config) -> Config:
    """The config with what `auto` means on this process's GPU, if that differs from what it means on a recent one."""
    if not is_before_ampere():
        return config
    kernels = "exact" if config.model.kernels == "exact" else "stock"
    return config.with_model(dtype=config.model.dtype_on(gpu=False), kernels=kernels)


@contextmanager
def running_on(gpu: int) -> Iterator[None]:
    """Make this GPU the current one, for a run. Raises TandemError if its driver cannot start."""
    try:
        torch.cuda.set_device(gpu)
    except RuntimeError as error:
        raise TandemError(_driver_advice(error)) from None
    with without_tf32():
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Keep all the bits of float32 products. Some rotary embeddings use one, and TF32 rounds positions above 2,048."""
    matmul = torch.backends.cuda.matmul
    was_on = matmul.fp32_precision == "tf32"
    if was_on:
        matmul.allow_tf32 = False  # this sets both of PyTorch's switches, which must agree
    try:
        yield
    finally:
        if was_on:
            matmul.allow_tf32 = True


def _driver_advice(error: RuntimeError) -> str:
    cause = str(error).strip().partition("\n")[0].partition(" Please ")[0]
    if "driver" not in cause.lower():
        return f'CUDA cannot start: {cause} Check `nvidia-smi`, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
    major = str(torch.version.cuda).partition(".")[0]
    needed = f"NVIDIA driver {OLDEST_DRIVERS[major]} or newer" if major in OLDEST_DRIVERS else "a newer NVIDIA driver"
    older_build = "" if major == "12" else ", or install a CUDA 12 build of PyTorch as docs/gpu.md describes"
    return (
        f"CUDA cannot start: {cause} This PyTorch is built for CUDA {torch.version.cuda}, which needs {needed}; "
        f"`nvidia-smi` shows yours. Update the driver{older_build}."
    )
