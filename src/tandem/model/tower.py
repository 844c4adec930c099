"""Runs a model's vision tower: once for each image, and with the same bits at any number of threads."""

import inspect
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tandem.kernels.compact import raw, stored
from tandem.model.loaded import loaded
from tandem.model.lora import original_layers, without_wrapper
from tandem.model.sharding.placeholders import copy_modules
from tandem.model.sharding.weights import ShardedWeights, local
from tandem.model.towers import vision_prefixes
from tandem.system.processor import has_bfloat16
from tandem.system.threads import one_thread
from tandem.types import ImageFile

CACHE_BYTES = 2**31  # of host memory, for the features of the latest images
T = TypeVar("T")


@dataclass(frozen=True)
class Features:
    """What the text model gets of one image."""

    ids: list[int]  # from its first placeholder to its last
    # [1 + layers, placeholders, hidden size]: their embeddings, and what the first layers add to them, as in Qwen3-VL.
    values: Tensor
    positions: Tensor | None  # [3, ids], for a model whose rotary positions follow an image's rows and columns


class Tower:
    """The vision tower and its projector, on PyTorch's own operations, with a cache of what they have computed.

    It has modules of its own, which no policy's kernels touch. Their weights are the model's, or else whole copies of
    those that are divided over ranks, because each rank has other images and so cannot join in collectives.
    """

    def __init__(self, sharded: ShardedWeights, dtype: torch.dtype, *, adapters: bool = True) -> None:
        """Every rank must make it together. `dtype` is the compute type."""
        self.processor = loaded(sharded.skeleton).processor
        self.is_list = True  # whether the model takes features as a list of tensors; known after the first image
        self._sharded = sharded
        prefixes = vision_prefixes(sharded.skeleton)
        self._weights = {name: weight for name, weight in sharded.parameters.items() if name.startswith(prefixes)}
        self._has_copies = sharded.mesh.divides_weights
        if self._has_copies:
            self._weights = {name: self._whole_copy(name) for name in self._weights}
        self._trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad and adapters}
        modules = copy_modules(sharded.skeleton, lambda name, weight: self._weights.get(name, weight)).eval()
        for layer, original in ({} if adapters else original_layers(modules)).items():
            vars(layer)["forward"] = original
        self._device = next(iter(self._weights.values())).device
        # Without the instructions, PyTorch's bfloat16 on a CPU is several times slower than its float32.
        self._rounds = dtype == torch.bfloat16 and (self._device.type != "cpu" or has_bfloat16())
        for module in modules.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self._device))
        self.model = without_wrapper(modules)
        self._cache = OrderedDict[ImageFile, Features]()
        self._lock = threading.Lock()  # the KL reference may share it, from another thread
        self._leaves: dict[ImageFile, Tensor] = {}  # the features that this update's gradient has reached

    @property
    def is_trained(self) -> bool:
        """Whether training changes its weights."""
        return bool(self._trained)

    def features(self, files: Iterable[ImageFile]) -> dict[ImageFile, Features]:
        """Return the features of these images. Those that are not in the cache are computed side by side."""
        wanted = list(dict.fromkeys(files))
        with self._lock:
            missing = [file for file in wanted if file not in self._cache]
            self._cache.update(zip(missing, list(self._each(self._encode, missing)), strict=True))
            for file in wanted:
                self._cache.move_to_end(file)
            found = {file: self._cache[file] for file in wanted}
            while missing and sum(each.values.nbytes for each in self._cache.values()) > CACHE_BYTES:
                self._cache.popitem(last=False)
        return found

    def tracked(self, file: ImageFile, values: Tensor) -> Tensor:
        """Return an image's values for a forward pass. In training, their gradient is collected for `backward`."""
        if not (self._trained and torch.is_grad_enabled()):
            return values
        return self._leaves.setdefault(file, values.detach().requires_grad_())

    @torch.inference_mode(False)
    def backward(self) -> None:
        """Send each image's summed gradient through a second run of the tower. Every rank must call it."""
        leaves, self._leaves = self._leaves, {}
        weights = list(self._trained.values())

        def gradients(file: ImageFile) -> Sequence[Tensor]:
            values = self._values(self.processor.inputs([file]))
            gradient = leaves[file].grad
            return torch.autograd.grad(values, weights, gradient.to(values), materialize_grads=True)  # type: ignore[union-attr]

        totals = [torch.zeros_like(weight) if self._has_copies else weight.grad for weight in weights]
        for parts in self._each(gradients, [file for file, leaf in leaves.items() if leaf.grad is not None]):
            torch._foreach_add_(totals, parts)  # type: ignore[arg-type]
        if self._has_copies:
            self._add_to_shards(totals)  # type: ignore[arg-type]

    @torch.no_grad()
    def take_new_weights(self, only: str | None = None) -> None:
        """Follow a change of the model's weights, or of `only` one of them. Every rank must call it."""
        for name in (name for name in self._weights if only in (None, name)):
            self._cache.clear()
            if self._has_copies:
                raw(stored(self._weights[name])).copy_(raw(stored(self._sharded.whole(name))))

    def _whole_copy(self, name: str) -> nn.Parameter:
        return nn.Parameter(self._sharded.whole(name), self._sharded.parameters[name].requires_grad)

    def _add_to_shards(self, totals: list[Tensor]) -> None:
        """Sum along `shard`, as FSDP would have. The optimizer sums along the other axes."""
        mesh = self._sharded.mesh
        mesh.shard.add_up(totals, mesh.device)
        for name, total in zip(self._trained, totals, strict=True):
            mesh.tensor.add_up([total] if name in self._sharded.divided_by_tensor else [], mesh.device)
            piece = local(self._sharded.parameters[name].grad)
            piece += total[self._sharded.first_row(name) :][: len(piece)].to(piece.device)

    @torch.no_grad()
    def _encode(self, file: ImageFile) -> Features:
        inputs = self.processor.inputs([file])
        places = (inputs["input_ids"][0] == self.processor.placeholder).nonzero()[:, 0]
        ids = inputs["input_ids"][:, places[0] : places[-1] + 1]
        positions = None
        if rope_index := getattr(self.model.base_model, "get_rope_index", None):
            kinds = (ids == self.processor.placeholder).long()
            given = {**inputs, "input_ids": ids, "mm_token_type_ids": kinds, "attention_mask": None}
            positions = rope_index(**_taken_by(rope_index, given))[0][:, 0]
        return Features(ids[0].tolist(), self._values(inputs).cpu(), positions)

    def _values(self, inputs: Any) -> Tensor:
        encode = self.model.base_model.get_image_features
        pixels = {name: value.to(self._device) for name, value in _taken_by(encode, inputs).items()}
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._rounds):
            output = encode(**pixels, return_dict=True)
        self.is_list = not isinstance(output.pooler_output, Tensor)
        parts = [output.pooler_output, *output.get("deepstack_features", ())]
        return torch.stack([torch.cat(list(part)) for part in parts]).float()

    def _each(self, work: Callable[[ImageFile], T], files: Sequence[ImageFile]) -> Iterator[T]:
        """Work on each image with one thread, since PyTorch's bits depend on how threads divide a tensor."""
        workers = torch.get_num_threads() if self._device.type == "cpu" else 1
        remaining = iter(files)
        while some := list(itertools.islice(remaining, workers)):
            with one_thread(), ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                results = list(pool.map(work, some))
            yield from results


def _taken_by(function: Callable[..., Any], inputs: Any) -> dict[str, Any]:
    return {name: inputs[name] for name in inspect.signature(function).parameters if name in inputs}
