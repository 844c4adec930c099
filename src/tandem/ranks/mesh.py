"""This rank's place in the layout, and the collectives along each of its axes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tandem.config.trainer import TrainerLayout
from tandem.ranks import channel

AXES = ("replicas", "shard", "sequence", "tensor")  # the last has neighbouring ranks, as it talks the most
BUCKET_BYTES = 2**24


@dataclass(frozen=True)
class Axis:
    """One kind of parallelism: how many ranks it spans, and which of them this is."""

    size: int = 1
    index: int = 0
    mesh: Any = None  # a one-dimensional DeviceMesh

    def chunk(self, count: int) -> range:
        """This rank's share of `count` things. As in FSDP, the last shares may be short or empty."""
        width = -(-count // self.size)
        return range(min(count, self.index * width), min(count, (self.index + 1) * width))

    def stack(self, tensor: Tensor) -> Tensor:
        """Gather every rank's tensor along a new first dimension. Its gradient is summed over the ranks."""
        return _AllGather.apply(tensor, self) if tensor.numel() else tensor.expand(self.size, *tensor.shape)

    def gather(self, tensor: Tensor, dim: int, count: int) -> Tensor:
        """Join each rank's `chunk(count)` along `dim` into the whole tensor."""
        if self.size == 1:
            return tensor
        dim %= tensor.ndim
        if missing := -(-count // self.size) - tensor.shape[dim]:
            tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim) + (0, missing))
        return self.stack(tensor).movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, count).contiguous()

    def add_up(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        """Replace each tensor by its sum over the ranks, which is taken on `device`."""
        for bucket in _buckets(tensors) if self.size > 1 else ():
            flats = [tensor.view(-1) for tensor in bucket]
            total = (torch.cat(flats) if len(flats) > 1 else flats[0]).to(device)
            dist.all_reduce(total, group=self.mesh.get_group())
            for flat, part in zip(flats, total.split([len(flat) for flat in flats]), strict=True):
                flat.copy_(part)


@dataclass(frozen=True)
class Mesh:
    """This rank's place on each axis. Ranks that differ only in `sequence` and `tensor` are one data-parallel rank."""

    replicas: Axis = Axis()
    shard: Axis = Axis()
    sequence: Axis = Axis()
    tensor: Axis = Axis()
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @property
    def dp_size(self) -> int:
        return self.replicas.size * self.shard.size

    @property
    def dp_rank(self) -> int:
        return self.replicas.index * self.shard.size + self.shard.index

    @property
    def leads_dp_rank(self) -> bool:
        return self.sequence.index == self.tensor.index == 0

    @property
    def ranks(self) -> int:
        return self.dp_size * self.sequence.size * self.tensor.size

    @property
    def divides_weights(self) -> bool:
        return self.shard.size * self.tensor.size > 1

    def from_ranks(self, value: Any) -> list[Any]:
        """Gather one value from each rank, and return the list on every rank."""
        return channel.exchange(value) if self.ranks > 1 else [value]

    def from_dp_ranks(self, value: Any) -> list[Any]:
        return self.from_ranks(value if self.leads_dp_rank else None)[:: self.ranks // self.dp_size]


def mesh_of(layout: TrainerLayout) -> Mesh:
    """Return the mesh of this layout over the default process group. Every rank must call it."""
    sizes, known = tuple(getattr(layout, name) for name in AXES), channel.world().meshes
    if sizes not in known:
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
        wide = {name: size for name, size in zip(AXES, sizes, strict=True) if size > 1}
        grid = dist.init_device_mesh(device.type, tuple(wide.values()), mesh_dim_names=tuple(wide))
        for group in grid.get_all_groups():
            group.set_timeout(channel.PATIENCE)  # or NCCL would end the process after ten minutes, and name no rank
        axes = {name: Axis(size, grid.get_local_rank(name), grid[name]) for name, size in wide.items()}
        known[sizes] = Mesh(**axes, device=device)
    return known[sizes]


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis) -> Tensor:
        ctx.group = axis.mesh.get_group()
        stacked = tensor.new_empty(axis.size, *tensor.shape)
        dist.all_gather(list(stacked), tensor.contiguous(), ctx.group)
        return stacked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        own = gradient.new_empty(gradient.shape[1:])
        dist.reduce_scatter(own, list(gradient.contiguous()), group=ctx.group)
        return own, None


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket, size = list[Tensor](), 0
    for tensor in filter(Tensor.numel, tensors):
        if bucket and size + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket
