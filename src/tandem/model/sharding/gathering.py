"""Has FSDP gather matrices in 16 bits, through its hooks for extending an all-gather. Gradients stay float32.

FSDP's own mixed precision would also round norms and gradients, and the trainer would then differ from the generator.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tandem.kernels.compact import compact


def gather_in(weight: Any, dtype: torch.dtype) -> None:
    """Make a sharded parameter travel in this type, and arrive as a compact float32 weight."""
    shard = weight._local_tensor
    shard.fsdp_pre_all_gather = functools.partial(_send, shard.detach(), dtype)
    shard.fsdp_post_all_gather = _receive


def _send(shard: Tensor, dtype: torch.dtype, mesh: Any, size: torch.Size, _: Any, __: Any, ___: Any) -> Any:
    device = torch.device(mesh.device_type)
    rows = shard.to(device, non_blocking=True).to(dtype)  # it may be offloaded
    missing = -(-size[0] // mesh.size()) - len(rows)  # the last ranks may have fewer rows
    return (F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, missing)) if missing else rows,), None


def _receive(gathered: tuple[Tensor, ...], _: None, __: torch.dtype, *, out: Tensor | None = None) -> Any:
    """Later gathers fill the same memory, so the weight that was made from the first one serves for all."""
    return None if out is not None else (compact(gathered[0]), ())
