"""Speaks to vLLM's server, in its development mode."""

import copy
import json
from pathlib import Path
from typing import Any

from tandem.errors import InputError
from tandem.servers.clients.base import Description, ServerClient, Shapes
from tandem.servers.clients.connection import Refused, ServerFailed
from tandem.types import Request, Turn

MAX_STOP_TEXTS = 4  # it runs past any others, and `to_turn` cuts there


class VllmClient(ServerClient):
    """The client of a vLLM server."""

    NAME = "vLLM"

    async def describe(self) -> Description:
        model = (await self.connection.get("/v1/models"))["data"][0]
        self._model = model["id"]
        try:
            await self.connection.get("/weight_info")
        except Refused:
            raise InputError(
                f"generator.urls: the vLLM server at {self.connection.url} cannot take weights. Start it with "
                "`tandem serve`, or with VLLM_SERVER_DEV_MODE=1, and check its version against docs/engines.md."
            ) from None
        workers = (await self.connection.get("/get_world_size?include_dp=true"))["world_size"]
        replicas = workers // (await self.connection.get("/get_world_size?include_dp=false"))["world_size"]
        try:
            facts = json.loads((await self._call_workers("tandem_describe"))[0])
        except Refused:
            facts = {"no_broadcast": "it lacks the worker extension that `tandem serve` gives it"}
        if facts.get("on_gpu"):
            facts["nccl"] = tuple(map(json.loads, await self._call_workers("tandem_describe_nccl")))
        return Description(workers, replicas, context=model.get("max_model_len"), **facts)

    async def held_version(self) -> str | None:
        return (await self.connection.get("/weight_info"))["weight_version"]

    async def generate(self, request: Request) -> list[Turn]:
        sampling = request.sampling
        count = request.samples if sampling.temperature else 1  # it refuses to repeat a greedy sample
        body = {
            "model": self._model,
            "prompt": request.context.ids,
            "n": count,
            "seed": request.own_seed >> 1,  # it adds each sample's index, which must not overflow
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": sampling.min_p,  # whatever is left out comes from the model's generation config
            "min_tokens": 0,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "ignore_eos": False,
            "stop_token_ids": sorted(self.stops.token_ids),
            "stop": list(sampling.stop[:MAX_STOP_TEXTS]),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "include_stop_str_in_output": True,
            "logprobs": 0,
            "return_token_ids": True,
        }
        choices = (await self.connection.post("/v1/completions", body))["choices"]
        self.check_version(await self.held_version())
        samples = [
            self.to_turn(request, found["token_ids"], found["logprobs"]["token_logprobs"], found["finish_reason"])
            for found in sorted(choices, key=lambda found: found["index"])
        ]
        return samples + [copy.deepcopy(samples[0]) for _ in range(request.samples - count)]

    async def begin_update(self) -> None:
        await self.connection.post("/pause?mode=abort")

    async def load_folder(self, folder: Path) -> None:
        await self._call_workers("reload_weights", weights_path=str(folder))

    async def load_adapter(self, folder: Path) -> None:
        for name in await self.own_adapters():
            await self.connection.post("/v1/unload_lora_adapter", {"lora_name": name})
        self._model = str(self.version)
        await self.connection.post("/v1/load_lora_adapter", {"lora_name": self._model, "lora_path": str(folder)})

    async def join_group(self, invitation: dict[str, Any]) -> None:
        await self._call_workers("tandem_join", invitation=json.dumps(invitation))

    async def receive(self, buckets: list[Shapes], dtype: str) -> None:
        shapes = [entry for bucket in buckets for entry in bucket.items()]
        await self._call_workers("tandem_receive", shapes=json.dumps(shapes), dtype=dtype)

    async def end_update(self) -> None:
        if not (await self.connection.post("/reset_prefix_cache"))["success"]:  # loading leaves it as it was
            raise ServerFailed("could not clear its prefix cache")
        await self.connection.post("/update_weight_version", {"new_version": str(self.version)})
        await self.connection.post("/resume")

    async def sleep(self) -> None:
        await self.connection.post("/sleep?level=1")  # level 2 would drop the weights under an adapter

    async def wake(self) -> None:
        await self.connection.post("/wake_up")

    async def _call_workers(self, method: str, **arguments: str) -> list[Any]:
        reply = await self.connection.post("/collective_rpc", {"method": method, "kwargs": arguments})
        return reply["results"] if reply else []
