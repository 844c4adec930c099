"""Speaks to `tandem serve`."""

import base64
import json
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

from tandem.errors import TandemError
from tandem.ranks.failures import unpack_error
from tandem.servers.clients.base import Description, ServerClient, Shapes
from tandem.servers.clients.connection import Refused
from tandem.types import EngineCounts, Request, Turn


class BuiltinClient(ServerClient):
    """The client of the built-in engine's server."""

    NAME = "Tandem"
    _counts = EngineCounts()
    _group = ""  # the name of the group that the server was asked to join

    async def describe(self) -> Description:
        found = await self.connection.get("/info")
        shapes = {name: tuple(shape) for name, shape in found["shapes"].items()}
        mode = (found["kernels"], found["dtype"])
        return Description(on_gpu=found["on_gpu"], nccl=(found["nccl"],), mode=mode, shapes=shapes)

    async def held_version(self) -> str | None:
        return (await self.connection.get("/info"))["version"]

    async def generate(self, request: Request) -> list[Turn]:
        fields = vars(request.sampling) | {name: value for name, value in vars(request).items() if name != "sampling"}
        fields["prompt_ids"] = fields.pop("context").ids
        if images := request.context.images:
            fields["images"] = [
                {"start": image.start, "length": image.length, "data": base64.b64encode(image.file.data).decode()}
                for image in images
            ]
        reply = await self._post("/generate", **fields)
        self.check_version(reply["version"])
        self._counts += EngineCounts(**reply["counts"])
        return [Turn(request.context, weight_version=self.version.number, **found) for found in reply["samples"]]

    def take_counts(self) -> EngineCounts:
        counts = self._counts
        self._counts = EngineCounts()
        return counts

    async def begin_update(self) -> None:
        await self._post("/weights/begin")

    async def load_folder(self, folder: Path) -> None:
        await self._post("/weights/disk", folder=str(folder))

    async def join_group(self, invitation: dict[str, Any]) -> None:
        await self.connection.post("/weights/group", invitation)
        self._group = invitation["name"]

    async def receive(self, buckets: list[Shapes], dtype: str) -> None:
        names = [name for bucket in buckets for name in bucket]
        await self._post("/weights/broadcast", group=self._group, names=names)

    async def upload(self, safetensors: bytes) -> None:
        await self._explained(self.connection.upload(f"/weights/upload?version={self.version}", safetensors))

    async def end_update(self) -> None:
        await self._post("/weights/end", stop_token_ids=sorted(self.stops.token_ids))

    async def _post(self, path: str, **fields: Any) -> Any:
        return await self._explained(self.connection.post(path, {"version": str(self.version), **fields}))

    async def _explained(self, call: Awaitable[Any]) -> Any:
        """Await a reply. A conflict with another trainer ends the run, since trying again would only end that one."""
        try:
            return await call
        except Refused as refusal:
            if refusal.status == 409:
                self.check_version(await self.held_version())
            if refusal.status == 422:  # the model has failed, as it would on any other server
                raise unpack_error(json.loads(refusal.text), after=f" (at {self.connection.url})") from None
            if refusal.status == 423:
                raise TandemError(
                    f"The server at {self.connection.url} is in use by another trainer. Give each run its own server."
                ) from None
            raise
