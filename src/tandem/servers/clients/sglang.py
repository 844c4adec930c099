"""Speaks to SGLang's server."""

import contextlib
from pathlib import Path
from typing import Any

from tandem.errors import InputError
from tandem.servers.clients.base import Description, ServerClient, Shapes
from tandem.servers.clients.connection import Refused, ServerFailed
from tandem.types import Request, Turn, keyed_seed

MAX_STOP_TEXTS = 32


class SglangClient(ServerClient):
    """The client of an SGLang server."""

    NAME = "SGLang"
    PING = "/model_info"  # its /health generates a token
    TAKES_TRIAL = False

    _adapter: str | None = None
    _group: str | None = None

    async def check_ready(self, timeout: float) -> None:
        await self.connection.post("/continue_generation", timeout=timeout)  # a trainer may have died in an update
        await super().check_ready(timeout)

    async def describe(self) -> Description:
        self._settings = settings = await self.connection.get("/server_info")
        self._adapter = self._group = None
        single = settings["dp_size"] == 1  # otherwise it takes only whole weights, from a folder
        whole = single and settings.get("pp_size", 1) == 1
        on_gpu = settings["device"] == "cuda"
        nccl: tuple[dict[str, str], ...] = ()
        if on_gpu:
            with contextlib.suppress(Refused):  # `tandem serve` did not start it
                nccl = (await self.connection.get("/tandem_describe_nccl"),)
        return Description(
            workers=settings["tp_size"],
            replicas=settings["dp_size"],
            on_gpu=on_gpu,
            nccl=nccl,
            context=settings.get("max_req_input_len"),
            no_broadcast=None if whole else "SGLang has none with --dp-size or --pp-size",
            takes_adapters=single and bool(settings.get("enable_lora")),
        )

    async def held_version(self) -> str | None:
        return (await self.connection.get("/model_info"))["weight_version"]

    async def generate(self, request: Request) -> list[Turn]:
        sampling = request.sampling
        parameters = {
            "max_new_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": sampling.min_p,  # whatever is left out comes from the model's generation config
            "min_new_tokens": 0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "ignore_eos": False,
            "stop_token_ids": sorted(self.stops.token_ids),
            # It runs past the stop texts that it is not given, and `to_turn` cuts there.
            "stop": None if self._settings.get("skip_tokenizer_init") else list(sampling.stop[:MAX_STOP_TEXTS]) or None,
            "skip_special_tokens": False,
        }
        body: dict[str, Any] = {
            "input_ids": request.context.ids,
            "sampling_params": parameters | {"n": request.samples},
        }
        if self._settings.get("enable_deterministic_inference"):  # only then are seeds used, and one would make clones
            if sampling.min_p:  # its sampler would fail an assertion, which ends the server
                raise InputError(
                    "rollout.min_p: SGLang cannot apply it with --enable-deterministic-inference. Remove either."
                )
            seeds = (keyed_seed(request.own_seed, index) >> 32 for index in range(request.samples))
            body["input_ids"] = [request.context.ids] * request.samples
            body["sampling_params"] = [parameters | {"sampling_seed": seed} for seed in seeds]
        reply = await self.connection.post("/generate", body | {"return_logprob": True, "lora_path": self._adapter})
        samples = []
        for found in reply if isinstance(reply, list) else [reply]:
            facts = found["meta_info"]
            self.check_version(facts["weight_version"])
            logprobs, ids = ([entry[column] for entry in facts["output_token_logprobs"]] for column in (0, 1))
            samples.append(self.to_turn(request, ids, logprobs, facts["finish_reason"]["type"]))
        return samples

    async def begin_update(self) -> None:
        await self.connection.post("/pause_generation", {"mode": "abort"})

    async def load_folder(self, folder: Path) -> None:
        await self._change("/update_weights_from_disk", model_path=str(folder))

    async def load_adapter(self, folder: Path) -> None:
        for name in await self.own_adapters():
            await self._change("/unload_lora_adapter", lora_name=name)
        self._adapter = str(self.version)
        await self._change("/load_lora_adapter", lora_name=self._adapter, lora_path=str(folder))

    async def join_group(self, invitation: dict[str, Any]) -> None:
        with contextlib.suppress(ServerFailed):  # one that broke off would block the next
            await self._change("/end_weight_update")
        self._group = invitation["name"]
        await self._change(
            "/init_weights_update_group",
            master_address=invitation["host"],
            master_port=invitation["port"],
            rank_offset=1,
            world_size=invitation["size"],
            group_name=self._group,
            backend=invitation["backend"],
        )

    async def receive(self, buckets: list[Shapes], dtype: str) -> None:
        await self._change("/begin_weight_update")
        for bucket in buckets:  # it holds all the tensors of one request at once
            tensors = {"names": list(bucket), "shapes": list(bucket.values()), "dtypes": [dtype] * len(bucket)}
            await self._change("/update_weights_from_distributed", **tensors, group_name=self._group, flush_cache=False)
        await self._change("/end_weight_update")

    async def end_update(self) -> None:
        await self.connection.post("/flush_cache?timeout=60")
        await self._change("/update_weight_version", new_version=str(self.version))
        await self.connection.post("/continue_generation")

    async def sleep(self) -> None:
        await self.connection.post("/flush_cache?timeout=60")  # waits until it is idle, or the next call would end it
        await self.connection.post("/release_memory_occupation")

    async def wake(self) -> None:
        await self.connection.post("/resume_memory_occupation")

    async def detach(self) -> None:
        if self._group:
            await self._change("/destroy_weights_update_group", group_name=self._group)

    async def _change(self, path: str, **fields: Any) -> None:
        reply = await self.connection.post(path, fields)
        if isinstance(reply, dict) and reply.get("success") is False:
            raise ServerFailed(f"failed at {path}: {reply.get('message') or reply.get('error_message')}")
