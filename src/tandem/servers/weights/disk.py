"""Weights through a folder that the servers can see too. They learn its name once it is whole."""

import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from tandem.errors import TandemError
from tandem.servers.clients.base import Version
from tandem.servers.fleet import Fleet


class Disk:
    def __init__(self, fleet: Fleet, root: Path, write: Callable[[Path], None], is_adapter: bool = False) -> None:
        self.fleet, self.root, self.write, self.is_adapter = fleet, root, write, is_adapter

    def send(self, version: Version) -> None:
        # A name is never used twice, so that no network file system can answer from its cache.
        folder = self.root / f"version-{version.number:06d}-{secrets.token_hex(4)}"
        self.close()
        try:
            folder.mkdir(parents=True)
            self.write(folder)
        except (OSError, SafetensorError) as error:
            raise TandemError(
                f"The servers' weights cannot be written to {self.root}: {error}. Make room, or set "
                'generator.weight_sync = "broadcast".'
            ) from None
        self.fleet.on_all(lambda client: client.load_adapter(folder) if self.is_adapter else client.load_folder(folder))

    def close(self) -> None:
        for folder in self.root.glob("version-*"):
            shutil.rmtree(folder, ignore_errors=True)
