"""Keeps Weights & Biases offline, and reads back what the real trackers have written."""

import json
import struct

import pytest


@pytest.fixture(scope="module", name="wandb")
def offline_wandb(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("wandb"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}.items():
            patch.setenv(f"WANDB_{name}", value)
        for name in ("X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO", "SAGEMAKER_DISABLE", "DISABLE_GIT"):
            patch.setenv(f"WANDB_{name}", "true")
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", home)
        pytest.importorskip("tensorboard")
        module = pytest.importorskip("wandb")
        yield module
        module.teardown()


def read_tensorboard(run_dir, folder="tensorboard"):
    """As TensorBoard's server does."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_dir / folder), tensor_size_guidance={"scalars": 0}).Reload()
    return lambda name: [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(name)]


def read_wandb(run_dir):
    """Everything that `wandb sync wandb/offline-run-*` would send."""
    from wandb.proto.wandb_internal_pb2 import Record

    rows = []
    for file in sorted(run_dir.glob("wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, log_entries(file.read_bytes())):
            if record.HasField("history"):
                row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
                rows.append((record.history.step.num, row))
    return lambda name: [(step, row[name]) for step, row in rows if name in row]


def log_entries(data):
    """LevelDB's log format after a header of 7 bytes: fragments that never cross a 32 KiB block."""
    position, entry = 7, b""
    while position + 7 <= len(data):
        if (room := -position % 32768) < 7:
            position += room
        _, length, kind = struct.unpack_from("<IHB", data, position)
        entry += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # whole, or the last fragment
            yield entry
            entry = b""
