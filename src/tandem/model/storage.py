"""Decides the type in which each weight is stored. Whatever that is, the model's weights behave as float32 ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tandem.kernels.compact import HALF_TYPES, Compact, Stored, compact, raw, stored, widened, with_raw
from tandem.kernels.nf4 import BLOCK, NF4, decode_blocks, encode_blocks
from tandem.kernels.quantized import MXFP4, Quantized
from tandem.model.lora import has_adapters
from tandem.model.rounding import LINEAR_LAYERS, multiplied_weights

Places = list[tuple[nn.Module, str]]  # the modules that have one weight, with its name in each


@dataclass(frozen=True)
class Storage:
    """A rule for storing a model's weights. The default suits a model that is being trained."""

    compact: Literal["frozen", "all", "none"] = "frozen"  # the matrices that stay in fewer bits if they come so
    rounded_to: torch.dtype = torch.float32  # the compute type, for a model that is never optimized or saved


class StorageTypes:
    """Applies a `Storage` to the weights of one model, by their names."""

    def __init__(self, model: nn.Module, storage: Storage) -> None:
        self.storage = storage
        self.places = places_of(model)
        products = set(multiplied_weights(model))
        # Only products read these, so rounding them to the compute type changes nothing. Not so a tied embedding.
        self.multiplied = {name for name, places in self.places.items() if products.issuperset(places)}
        self._embeddings = {
            name for name, places in self.places.items() if any(isinstance(owner, nn.Embedding) for owner, _ in places)
        }

    def storable(self, name: str, weight: Tensor, *, sharded: bool = False) -> Stored:
        """Return a weight's values as they are stored, or decoded if they may not stay quantized, as under FSDP."""
        values = stored(weight)
        if isinstance(values, Quantized) and (sharded or name not in self.multiplied or not self._may_stay(name)):
            return values.decode(torch.bfloat16 if isinstance(values, MXFP4) else torch.float32)  # both are exact
        return values

    def dtype(self, name: str, values: Stored) -> torch.dtype | None:
        """The type in which to store what `storable` returned. None keeps it as it is."""
        if isinstance(values, Quantized):
            return None
        if not values.is_floating_point() or (self._may_stay(name) and values.dtype in HALF_TYPES):
            return values.dtype
        return self.storage.rounded_to if name in self.multiplied else torch.float32

    def _may_stay(self, name: str) -> bool:
        rule = self.storage.compact
        is_matrix = name in self.multiplied or name in self._embeddings
        return is_matrix and (rule == "all" or (rule == "frozen" and not self.weight(name).requires_grad))

    def weight(self, name: str) -> nn.Parameter:
        """The parameter as it is now."""
        return getattr(*self.places[name][0])


def places_of(model: nn.Module) -> dict[str, Places]:
    """Find where each weight is used, by the names of `named_parameters`."""
    names = {weight: name for name, weight in model.named_parameters()}
    places: dict[str, Places] = {name: [] for name in names.values()}
    for module in model.modules():
        for key, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            places[names[weight]].append((module, key))
    return places


def put_weight(places: Places, value: Tensor) -> nn.Parameter:
    """Give a weight a new value. It stays the same parameter, unless one of the two values is compact."""
    weight = getattr(*places[0])
    if isinstance(weight, Compact) or isinstance(value, Compact):
        weight = nn.Parameter(value, weight.requires_grad)
        for module, key in places:
            setattr(module, key, weight)
    else:
        weight.data = value
        weight.grad = None
        vars(weight).pop("read", None)  # it was a lazy one
    return weight


@torch.no_grad()
def store_weights(
    model: nn.Module, storage: Storage, device: torch.device | None, read: Callable[[Tensor], Tensor] = Tensor.detach
) -> None:
    """Convert a model's weights one at a time, into memory of their own. Without a `device`, each stays on its own."""
    types = StorageTypes(model, storage)
    for name, places in types.places.items():
        values = types.storable(name, read(types.weight(name)))
        dtype = types.dtype(name, values)
        tensor = raw(values)
        mapped = not tensor.untyped_storage().resizable()  # a view of the file, which someone may overwrite
        tensor = tensor.to(device or tensor.device, dtype, copy=mapped).contiguous()
        put_weight(places, compact(with_raw(values, tensor)))


def in_fewest_bits(weight: Tensor) -> Tensor:
    """Return a matrix in 16 bits if that loses nothing, as after loading a 16-bit checkpoint, or else as it is."""
    if weight.ndim > 1 and weight.dtype == torch.float32 and not isinstance(weight, Compact):
        for dtype in HALF_TYPES:
            if torch.equal((narrow := weight.detach().to(dtype)).float(), weight):
                return compact(narrow)
    return weight


def nf4_layers(model: Any) -> list[Any]:
    """List the layers that NF4 covers: all linear ones but the head and the adapters' own."""
    head = model.get_output_embeddings()
    untouched = set(head.modules() if head else ())
    return [
        layer
        for name, layer in model.named_modules()
        if type(layer) in LINEAR_LAYERS and layer not in untouched
        if not (has_adapters(model) and (".lora_" in name or ".modules_to_save." in name))
    ]


def in_nf4(read: Callable[[], Tensor], is_transposed: bool, device: torch.device) -> Tensor:
    """Read a matrix and quantize it. GPT-2 keeps its matrices as [inputs, outputs], and blocks run along the inputs."""
    weight = read().to(device)
    weight = widened(weight) if is_transposed or isinstance(stored(weight), Quantized) else weight
    weight = weight.T if is_transposed else weight
    matrix = nf4_matrix(*encode_blocks(weight), weight.shape)
    return matrix.T if is_transposed else matrix


def nf4_matrix(codes: Tensor, scales: Tensor, shape: Any) -> Tensor:
    """Lay out codes and scales. Blocks that span two rows have no kernel, so such a matrix is held in float32."""
    rows, columns = shape
    if columns % BLOCK == 0:
        return compact(NF4.of(codes, scales, rows))
    padded = torch.nn.functional.pad(codes, (0, len(scales) * BLOCK // 2 - len(codes)))
    return decode_blocks(padded, scales).flatten()[: rows * columns].view(rows, columns)
