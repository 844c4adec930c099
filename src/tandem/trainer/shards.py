"""Divides a model's weights into parts of bounded size, so that a second whole copy of them never exists."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor


class Shards:
    """The division of some tensors into files or messages. A tensor above `max_bytes` gets a shard of its own."""

    def __init__(self, like: Mapping[str, Tensor], max_bytes: int) -> None:
        """`like` gives each tensor's name, shape and type, in the order in which they will come."""
        # Made anew, because the library would count all the storage behind a view.
        self.like = {name: torch.empty_like(tensor, device="meta") for name, tensor in like.items()}
        self._split = split_torch_state_dict_into_shards(self.like, max_shard_size=max_bytes)
        self.names: list[list[str]] = list(self._split.filename_to_tensors.values())

    def fill(self, tensors: Iterable[tuple[str, Tensor]], device: str = "cpu") -> Iterator[dict[str, Tensor]]:
        """Yield one shard at a time. Each is emptied when the next is asked for."""
        stream = iter(tensors)
        arrived: dict[str, Tensor] = {}
        for names in self.names:
            while names[-1] not in arrived:
                name, tensor = next(stream)
                assert tensor.shape == self.like[name].shape
                arrived[name] = tensor.detach().to(device, self.like[name].dtype).contiguous()
                del tensor  # or it would outlive its shard
            shard = {name: arrived.pop(name) for name in names}
            yield shard
            shard.clear()
        assert next(stream, None) is None

    def save(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        """Write them as the safetensors files of a Hugging Face model folder."""
        for shard, file in zip(self.fill(tensors), self._split.filename_to_tensors, strict=True):
            save_tensors(shard, folder / file)
        if self._split.is_sharded:
            index = {"metadata": self._split.metadata, "weight_map": self._split.tensor_to_filename}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write one safetensors file."""
    # safetensors refuses two names for the same memory, which weights that were tied through `.data` have.
    owners = {tensor.data_ptr(): name for name, tensor in tensors.items()}
    apart = {name: tensor if owners[tensor.data_ptr()] == name else tensor.clone() for name, tensor in tensors.items()}
    path.touch()
    mode = path.stat().st_mode
    save_file(apart, path, {"format": "pt"})
    path.chmod(mode)  # safetensors lets only the owner read it, whatever the umask says
