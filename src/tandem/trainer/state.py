"""The trained weights and AdamW's moments, as a torch distributed checkpoint, which loads under any layout.

The keys are part of the checkpoint format: `weight.NAME`, `exp_avg.NAME` and `exp_avg_sq.NAME` for each parameter,
and `reference.NAME` with `algorithm.sync_ref_model`.
"""

import logging
import pickle
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from tandem.errors import TandemError
from tandem.model.towers import from_text_only
from tandem.ranks import channel
from tandem.trainer.optimizer import Optimizer

logger = logging.getLogger(__name__)

MOMENTS = ("exp_avg", "exp_avg_sq")
# All that the index of a checkpoint is made of, by the top-level package of each.
INDEX_PARTS = {
    "torch": {
        "Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties",
        "_StorageInfo", "_MEM_FORMAT_ENCODING", "_get_layout", "Size", "float32", "bfloat16",
    },
    "pathlib": {"PosixPath"},
}  # fmt: skip


@dataclass(frozen=True)
class LocalShard:
    """This rank's rows of one tensor of the checkpoint."""

    tensor: Tensor
    first: int
    whole_shape: torch.Size

    @property
    def chunk(self) -> ChunkStorageMetadata:
        """Where the rows lie in the whole tensor, in PyTorch's terms."""
        offsets = [0 if dim else self.first for dim in range(self.tensor.ndim)]
        return ChunkStorageMetadata(torch.Size(offsets), self.tensor.shape)


def save(optimizer: Optimizer, folder: Path) -> None:
    """Write the trained weights and their moments. Every rank must call it. Raises OSError."""
    _write(_rows(optimizer), _group(optimizer), folder)


def snapshot(optimizer: Optimizer, most_bytes: float) -> Callable[[Path], None] | None:
    """Copy the state of a lone rank to host memory. Returns a function that writes it once, on any thread.

    None if the copy would take more than `most_bytes`.
    """
    rows = _rows(optimizer)
    if sum(shard.tensor.nbytes for shard in rows.values()) > most_bytes:
        return None
    copies = {key: replace(shard, tensor=shard.tensor.to("cpu", copy=True)) for key, shard in rows.items()}

    def write(folder: Path) -> None:
        try:
            _write(copies, None, folder)
        finally:
            copies.clear()

    return write


def checksum(optimizer: Optimizer) -> str:
    """Sum the bits of all trained weights, so that a step that is repeated can be compared. Every rank must call it."""
    sums = [piece.detach().view(torch.int32).sum(dtype=torch.int32) for piece in optimizer.pieces.values()]
    own = int(torch.stack(sums).sum())
    return f"{sum(optimizer.sharded.mesh.from_ranks(own)) % 2**32:08x}"


def load(optimizer: Optimizer, folder: Path, updates_done: int) -> None:
    """Read the trained weights and their moments, whatever layout saved them. Every rank must call it."""
    reader = _Reader(folder)
    rows = _rows(optimizer)
    saved = reader.index.state_dict_metadata
    for key in saved:  # the model may have been saved in its text-only class
        kind, _, name = key.partition(".")
        if (own := f"{kind}.{from_text_only(optimizer.sharded.skeleton, name)}") in rows:
            rows[key] = rows.pop(own)
    if untrained := [key for key in rows.keys() - saved.keys() if ".experts." in key and ".lora_" in key]:
        logger.warning("The checkpoint has no adapters for the model's experts. They are trained from now on.")
        rows = {key: shard for key, shard in rows.items() if key not in untrained}
    try:
        _transfer(dcp.load, _group(optimizer), storage_reader=reader, planner=_LoadPlanner(rows))
    except OSError as error:
        raise channel.together(TandemError(f"Cannot load {folder}: {error}")) from error
    optimizer.updates_done = updates_done
    for values in optimizer.adamw.state.values():
        values["step"].fill_(updates_done)


class SavedWeights:
    """Reads the trained weights of a checkpoint one at a time, in one process, whatever layout saved them."""

    def __init__(self, folder: Path) -> None:
        self._files = _Reader(folder)
        saved: dict[str, Any] = self._files.index.state_dict_metadata
        self.shapes = {key.removeprefix("weight."): saved[key].size for key in saved if key.startswith("weight.")}
        self._files.set_up_storage_reader(self._files.index, True)

    def read(self, name: str) -> Tensor:
        """Read one whole weight, by its parameter's name."""
        whole = torch.empty(self.shapes[name], dtype=torch.float32)
        planner = _LoadPlanner({f"weight.{name}": LocalShard(whole, 0, whole.shape)})
        planner.set_up_planner({}, self._files.index, True)
        self._files.read_data(planner.create_local_plan(), planner).wait()
        return whole


class _IndexUnpickler(pickle.Unpickler):
    """Builds only what an index is made of, so that a stranger's checkpoint cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        is_loaded = module in sys.modules  # importing a module would run it
        if not is_loaded or name not in INDEX_PARTS.get(module.partition(".")[0], ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is no part of an index")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """Reads the index with `_IndexUnpickler`. PyTorch reads the tensors themselves with `weights_only`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            with (folder / ".metadata").open("rb") as file:
                self.index: Metadata = _IndexUnpickler(file).load()
        except pickle.UnpicklingError as error:
            message = f"The index in {folder} is refused: {error}. Use a checkpoint that Tandem wrote."
            raise channel.together(TandemError(message)) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.index


class _Writer(dcp.FileSystemWriter):
    """Raises the OSError of a full disk. PyTorch's own error says only that a position is unexpected."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            raise error.__context__ or error from None


class _SavePlanner(dcp.DefaultSavePlanner):
    """Plans the writing of this rank's rows. Of the ranks that hold the same rows, the global plan lets one write."""

    def __init__(self, rows: dict[str, LocalShard]) -> None:
        super().__init__()
        self.rows = rows

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            WriteItem(
                MetadataIndex(key, rows.chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(rows.chunk, TensorProperties(rows.tensor.dtype), rows.whole_shape),
            )
            for key, rows in self.rows.items()
        ]
        return dcp.SavePlan(items, planner_data={})

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.rows[index.fqn].tensor


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Plans the reading of this rank's rows, from whichever saved shards hold them."""

    def __init__(self, rows: dict[str, LocalShard]) -> None:
        super().__init__()
        self.rows = rows

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        saved: dict[str, Any] = self.metadata.state_dict_metadata
        items = []
        for key, rows in self.rows.items():
            if key.startswith("reference.") and key not in saved:
                continue  # it has not moved so far
            if key not in saved or saved[key].size != rows.whole_shape:
                raise ValueError(f"It holds no {key} of shape {tuple(rows.whole_shape)}.")
            items += create_read_items_for_chunk_list(key, saved[key], [rows.chunk])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.rows[index.fqn].tensor


def _rows(optimizer: Optimizer) -> dict[str, LocalShard]:
    found = {}
    sharded = optimizer.sharded
    for name, piece in optimizer.pieces.items():
        if piece.numel():
            values = optimizer.adamw.state[piece]
            if not values:  # as the first update would make them
                values.update({moment: torch.zeros_like(piece) for moment in MOMENTS})
                values["step"] = torch.zeros((), device=piece.device)
            tensors = {"weight": piece.detach(), **{moment: values[moment] for moment in MOMENTS}}
            if optimizer.moving_reference:
                tensors["reference"] = optimizer.moving_reference.pieces[name].detach()
            for kind, tensor in tensors.items():
                found[f"{kind}.{name}"] = LocalShard(tensor, sharded.first_row(name), sharded.shapes[name])
    return found


def _group(optimizer: Optimizer) -> Any:
    return channel.world().group if optimizer.sharded.mesh.ranks > 1 else None


def _write(rows: dict[str, LocalShard], group: Any, folder: Path) -> None:
    writer = _Writer(folder, per_thread_copy_ahead=0)  # copying ahead would use the GPU's streams from another thread
    _transfer(dcp.save, group, storage_writer=writer, planner=_SavePlanner(rows))


def _transfer(move: Callable[..., object], group: Any, **arguments: Any) -> None:
    """Call `dcp.save` or `dcp.load`. A failure on any rank is raised on all of them, as an OSError."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # `catch_warnings` is not safe on a thread
    try:
        move({}, process_group=group, no_dist=group is None, **arguments)
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise channel.together(cause if isinstance(cause, OSError) else OSError(str(cause))) from None
