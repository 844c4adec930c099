"""A model's weights over the ranks. Each holds a range of each weight's rows: `tensor` cuts first, then `shard`."""

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from tandem.kernels.compact import HALF_TYPES, Compact, Stored, compact, raw, stored, with_raw
from tandem.model.loaded import loaded
from tandem.model.lora import without_wrapper
from tandem.model.sharding.gathering import gather_in
from tandem.model.sharding.placeholders import WeightReader, copy_modules, lazy_parameter, placeholder
from tandem.model.sharding.tensor import divide_layers
from tandem.model.storage import Storage, StorageTypes, places_of, put_weight
from tandem.ranks.mesh import Mesh

Result = TypeVar("Result")


def local(tensor: Any) -> Tensor:
    """Return this rank's rows of a parameter or gradient, without a copy."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor


def sharded_weights_of(model: Any) -> "ShardedWeights | None":
    """Return the `ShardedWeights` of a model that has been divided, or None."""
    return loaded(model).sharded


class ShardedWeights:
    """This rank's share of a model's weights. In one process that is all of them."""

    def __init__(self, model: Any, mesh: Mesh) -> None:
        """If the mesh divides weights, the model is changed in place, and cannot run until `fill`."""
        self.model = model
        self.mesh = mesh
        self.parameters: dict[str, nn.Parameter] = dict(model.named_parameters())
        self.shapes = {name: weight.shape for name, weight in self.parameters.items()}
        self._places = places_of(model)
        self.skeleton = model  # the undivided modules, whose weights are not to be used
        self._root: Any = None
        if mesh.divides_weights:
            self.skeleton = copy_modules(model, lambda _, weight: lazy_parameter(weight))
            loaded(model).sharded = self
        divided, self.hooked = divide_layers(model, mesh.tensor) if mesh.tensor.size > 1 else (set(), set())
        self.divided_by_tensor = {name for name, weight in self.parameters.items() if weight in divided}

    def empty_copy(self, mesh: Mesh) -> "ShardedWeights":
        """Make a frozen copy of the model on a mesh. It has no weights until `fill`."""
        return ShardedWeights(
            copy_modules(self.skeleton, lambda _, weight: lazy_parameter(weight)).requires_grad_(False), mesh
        )

    @torch.no_grad()
    def fill(
        self,
        weights: WeightReader,
        storage: Storage | None = None,
        *,
        offload: bool = False,
        compute_type: torch.dtype = torch.float32,
    ) -> None:
        """Take this rank's rows, a layer at a time. FSDP will gather matrices in `compute_type` or narrower."""
        types = StorageTypes(self.model, storage or Storage())
        names = {weight: name for name, weight in self.parameters.items()}
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
                setattr(module, name, buffer.to(self.mesh.device, dtype))
        root = _Root(self.model)
        for unit in (*_layers(self.model), root):
            own = [names.pop(weight) for weight in unit.parameters() if weight in names]
            wholes = {name: types.storable(name, weights(name), sharded=self.mesh.shard.size > 1) for name in own}
            for name in own:
                self._put(name, self._room_for(name, wholes[name], types.dtype(name, wholes[name])))
            if self.mesh.shard.size > 1:
                self._shard(unit, offload, is_root=unit is root)
                for name in own:
                    self._adopt_shard(name, compute_type if name in types.multiplied else torch.float32)
            for name in own:  # only now, so that no other rank's rows are read or written
                self.assign(name, wholes.pop(name))

    def empty(self) -> None:
        """Free the weights of a model that is not sharded."""
        for name, shape in self.shapes.items():
            self._put(name, placeholder(shape))

    def first_row(self, name: str) -> int:
        """Return the index, in the whole weight, of this rank's first row."""
        rows = self._tensor_rows(name)
        return rows.start + self.mesh.shard.chunk(len(rows)).start

    @torch.no_grad()
    def whole(self, name: str, piece: Tensor | None = None) -> Tensor:
        """Gather a whole weight, or else the tensor that `piece` is this rank's rows of. Every rank must ask."""
        values = stored(local(self.parameters[name] if piece is None else piece))
        tensor = raw(values).detach()
        if self.mesh.shard.size > 1:
            tensor = self.mesh.shard.gather(tensor.to(self.mesh.device), 0, len(self._tensor_rows(name)))
        if name in self.divided_by_tensor:
            tensor = self.mesh.tensor.gather(tensor, 0, self.shapes[name][0])
        return compact(with_raw(values, tensor))

    @torch.no_grad()
    def assign(self, name: str, whole: Stored) -> None:
        """Overwrite this rank's rows of a weight, in the type in which they are stored."""
        piece = raw(stored(local(self.parameters[name])))
        piece.copy_(raw(whole)[self.first_row(name) :][: len(piece)] if piece.ndim else raw(whole))

    def run(self, work: Callable[[], Result]) -> Result:
        """Run anything that calls the model or its head. Sharded weights are gathered as it needs them."""
        if self._root is None:
            return work()
        result = self._root(work)
        if not getattr(result, "requires_grad", False):  # otherwise the backward pass does it
            self._root.reshard()
        return result

    def _tensor_rows(self, name: str) -> range:
        rows = self.shapes[name][0] if self.shapes[name] else 0
        return self.mesh.tensor.chunk(rows) if name in self.divided_by_tensor else range(rows)

    def _room_for(self, name: str, whole: Stored, dtype: torch.dtype | None) -> Tensor:
        """Memory for this rank's part along `tensor`. FSDP takes it in its stored type, and gathers it as compact."""
        shape = raw(whole).shape
        if name in self.divided_by_tensor:
            shape = torch.Size([len(self._tensor_rows(name)), *shape[1:]])
        room = torch.empty(shape, dtype=dtype or raw(whole).dtype, device=self.mesh.device)
        return room if self.mesh.shard.size > 1 else compact(with_raw(whole, room))

    def _put(self, name: str, value: Tensor) -> None:
        earlier = self.parameters[name]
        self.parameters[name] = put_weight(self._places[name], value)
        if self.parameters[name] is not earlier:
            _free(earlier)

    def _adopt_shard(self, name: str, rounded_to: torch.dtype) -> None:
        """Take the parameter that FSDP has put in place of ours."""
        _free(self.parameters[name])
        self.parameters[name] = shard = self.model.get_parameter(name)
        travels_in = shard.dtype if shard.dtype in HALF_TYPES else rounded_to
        if travels_in in HALF_TYPES:
            gather_in(shard, travels_in)

    def _shard(self, unit: Any, offload: bool, *, is_root: bool) -> None:
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard  # slow to import

        policy = CPUOffloadPolicy(pin_memory=self.mesh.device.type == "cuda") if offload else OffloadPolicy()
        fully_shard(unit, mesh=self.mesh.shard.mesh, reshard_after_forward=not is_root, offload_policy=policy)
        unit.set_gradient_divide_factor(1.0)  # the loss already has the whole batch's denominator
        unit.set_force_sum_reduction_for_comms(True)
        self._root = unit


class _Root(nn.Module):
    """Makes some work one forward pass to FSDP. The model's own would end before the head is called on chunks."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def _free(replaced: nn.Parameter) -> None:
    """Let go of the memory of a parameter that has left the model. A reader of the weights may still refer to it."""
    if not isinstance(replaced, Compact):
        replaced.data = placeholder(replaced.shape)


def _layers(model: Any) -> list[nn.Module]:
    """The blocks that are gathered one at a time, inner ones first. One that shares weights stays with the root."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    named = without_wrapper(model)._no_split_modules or ()
    blocks = [
        module
        for module in model.modules()
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in named
    ]
    return [block for block in reversed(blocks) if all(uses[weight] == 1 for weight in block.parameters())]
