"""Weights through a folder that the servers can see too. It appears whole or not at all, and the one before goes."""

import json
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from tandem.errors import TandemError
from tandem.servers.clients.base import Version
from tandem.servers.fleet import Fleet
from tandem.servers.weights.weights import Weights


class Disk:
    def __init__(self, fleet: Fleet, root: Path, write: Callable[[Path], None], is_adapter: bool = False) -> None:
        self.fleet, self.root, self.write, self.is_adapter = fleet, root, write, is_adapter

    def send(self, version: Version) -> None:
        # A name is never used twice, so that no network file system can answer from its cache.
        folder = self.root / f"version-{version.number:06d}-{secrets.token_hex(4)}"
        partial = folder.with_suffix(".partial")
        self.close()
        try:
            partial.mkdir(parents=True)
            self.write(partial)
            partial.rename(folder)
        except (OSError, SafetensorError) as error:
            raise TandemError(
                f"The servers' weights cannot be written to {self.root}: {error}. Make room, or set "
                'generator.weight_sync = "broadcast".'
            ) from None
        self.fleet.on_all(lambda engine: engine.load_adapter(folder) if self.is_adapter else engine.load_folder(folder))

    def close(self) -> None:
        for folder in self.root.glob("version-*"):
            shutil.rmtree(folder, ignore_errors=True)


def write_shards(weights: Weights, folder: Path) -> None:
    files: dict[str, str] = {}
    for number, bucket in enumerate(weights.buckets("cpu"), 1):
        name = f"model-{number:05d}-of-{len(weights.layout):05d}.safetensors"
        save_file(bucket, folder / name, {"format": "pt"})
        files |= dict.fromkeys(bucket, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
