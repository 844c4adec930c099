"""The trained weights and AdamW's moments, as a torch distributed checkpoint, which loads under any layout.

The keys are part of the checkpoint format: `weight.NAME`, `exp_avg.NAME` and `exp_avg_sq.NAME` for each parameter,
and `reference.NAME` with `algorithm.sync_ref_model`.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from tandem.errors import TandemError
from tandem.ranks import channel
from tandem.system.storage import lacks_room
from tandem.trainer.optimizer import Optimizer

MOMENTS = ("exp_avg", "exp_avg_sq")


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
    _transfer(partial(dcp.save, storage_writer=_Files(folder)), _Writer(), optimizer, folder, OSError)


def snapshot(optimizer: Optimizer, most_bytes: float) -> Callable[[Path], None] | None:
    """Copy the state of a lone rank to host memory. Returns a function that writes it once, on any thread.

    None if the copy would take more than `most_bytes`.
    """
    rows = _rows(optimizer)
    if sum(shard.tensor.nbytes for shard in rows.values()) > most_bytes:
        return None
    planner = _Writer()
    planner.rows = {key: replace(shard, tensor=shard.tensor.to("cpu", copy=True)) for key, shard in rows.items()}

    def write(folder: Path) -> None:
        # Copying ahead would use the GPU's streams, and `dcp.save` would have to change the process's warning filters.
        files = _Files(folder, per_thread_copy_ahead=0)
        try:
            planner.set_up_planner({}, is_coordinator=True)
            files.set_up_storage_writer(True)
            plans, metadata = planner.create_global_plan([files.prepare_local_plan(planner.create_local_plan())])
            (plan,) = files.prepare_global_plan(plans)
            files.finish(metadata, [files.write_data(plan, planner).wait()])
        finally:
            planner.rows.clear()

    return write


def load(optimizer: Optimizer, folder: Path, updates_done: int) -> None:
    """Read the trained weights and their moments, whatever layout saved them. Every rank must call it."""
    _transfer(dcp.load, _Reader(), optimizer, folder, TandemError)
    optimizer.updates_done = updates_done
    for values in optimizer.adamw.state.values():
        values["step"].fill_(updates_done)


class SavedWeights:
    """Reads the trained weights of a checkpoint one at a time, in one process, whatever layout saved them."""

    def __init__(self, folder: Path) -> None:
        self._files = dcp.FileSystemReader(folder)
        self._metadata = self._files.read_metadata()
        saved: dict[str, Any] = self._metadata.state_dict_metadata
        self.shapes = {key.removeprefix("weight."): saved[key].size for key in saved if key.startswith("weight.")}
        self._files.set_up_storage_reader(self._metadata, True)

    def read(self, name: str) -> Tensor:
        """One whole weight, by its parameter's name."""
        whole = torch.empty(self.shapes[name], dtype=torch.float32)
        planner = _Reader()
        planner.rows = {f"weight.{name}": LocalShard(whole, 0, whole.shape)}
        planner.set_up_planner({}, self._metadata, True)
        self._files.read_data(planner.create_local_plan(), planner).wait()
        return whole


class _Files(dcp.FileSystemWriter):
    """Names a full disk on the rank that meets it. PyTorch's own error says only that a position is unexpected."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            raise OSError(lacks_room(error) or str(error)) from error


class _Writer(dcp.DefaultSavePlanner):
    """Plans the writing of this rank's rows. Of the ranks that hold the same rows, the global plan lets one write."""

    rows: dict[str, LocalShard]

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


class _Reader(dcp.DefaultLoadPlanner):
    """Plans the reading of this rank's rows, from whichever saved shards hold them."""

    rows: dict[str, LocalShard]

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


def _transfer(
    move: Callable[..., object], planner: Any, optimizer: Optimizer, folder: Path, failure: type[Exception]
) -> None:
    planner.rows = _rows(optimizer)
    ranks = {"process_group": channel.world().group} if optimizer.sharded.mesh.ranks > 1 else {"no_dist": True}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            move({}, checkpoint_id=folder, planner=planner, **ranks)
    except dcp.CheckpointException as error:  # on every rank, wherever it began
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise channel.together(failure(str(cause))) from error
