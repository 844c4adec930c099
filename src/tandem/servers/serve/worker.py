"""Owns the server's model. All work on it happens on the one thread that calls `run`."""

import asyncio
import logging
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from math import inf, prod
from pathlib import Path
from typing import Any, NoReturn

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tandem.config.schema import Config
from tandem.engine.completion import Stops
from tandem.engine.decoder import MAX_CACHE_ROWS
from tandem.engine.driver import Driver
from tandem.errors import InputError, TandemError
from tandem.kernels.graphs import free_bytes
from tandem.model import loading
from tandem.model.loaded import loaded
from tandem.servers.serve import messages
from tandem.servers.serve.messages import Rejection
from tandem.servers.serve.model import ServedModel
from tandem.servers.standalone.tandem_transfer import Receiver, describe_nccl
from tandem.types import Request

logger = logging.getLogger(__name__)

SAMPLE_FIELDS = ("ids", "logprobs", "finish_reason", "entropy")
PARTS_IN_MEMORY = 3  # of an update: the one that arrives, the one before it, and as much again to be safe


class ServerWorker:
    """Carries out the server's requests. Its coroutines run on the HTTP thread, and hand their work to `run`."""

    def __init__(self, config: Config) -> None:
        self._model = ServedModel(config, loading.load_tokenizer(config.model))
        self._driver = Driver(self._model.engine)
        self._shapes = self._model.shapes
        policy = self._model.policy
        self._vocabulary = policy.model.config.get_text_config().vocab_size
        self._context = loading.context_length(policy.model.config) or MAX_CACHE_ROWS
        self._receiver: Receiver | None = None
        self._group: str | None = None  # the name of the receiver's group
        self._incoming: str | None = None  # the version that is arriving; until it is whole, nothing is served
        self._missing: set[str] = set()
        self.version: str | None = None  # None until a trainer has sent one
        largest = max(4 * prod(shape) for shape in self._shapes.values())
        self.max_upload_bytes = max(largest, messages.BUCKET_BYTES) + messages.MAX_JSON_BYTES
        # Parsed JSON takes many times its bytes, so a body has little more room than a prompt or the weights' names.
        needed = 12 * self._context + sum(len(name) + 128 for name in self._shapes)
        self.max_json_bytes = min(2**19 + needed, messages.MAX_JSON_BYTES)
        self._processor = loaded(policy.model).processor
        self.max_request_bytes = messages.MAX_JSON_BYTES_WITH_IMAGES if policy.vision else self.max_json_bytes

    def run(self) -> NoReturn:
        """Work on the model, for as long as the server lives."""
        while True:
            try:
                self._driver.run_until(Future())
            except TandemError as error:
                self._driver.reset(error)
            except Exception as error:
                logger.error(f"The engine failed:\n{traceback.format_exc()}")
                self._driver.reset(Rejection(500, f"The engine failed: {error!r}"))

    async def submit(self, method: Callable[..., None], *arguments: Any) -> None:
        """Have one of the update's methods called, between two passes of the engine."""
        await self._driver.between_passes(lambda: method(*arguments), Exception)

    async def generate(self, message: messages.Generate) -> dict[str, Any]:
        """The reply to /generate. The engine's counts are those since the last reply."""
        if max(message.prompt_ids) >= self._vocabulary:
            raise Rejection(400, f"prompt_ids: the model has only {self._vocabulary} tokens.")
        if len(message.prompt_ids) + message.max_new_tokens > self._context:
            raise Rejection(400, f"The prompt and max_new_tokens exceed the model's context of {self._context} tokens.")
        if message.samples * (len(message.prompt_ids) + message.max_new_tokens) > messages.MAX_TOKENS:
            raise Rejection(
                400, f"samples: with their prompts they exceed {messages.MAX_TOKENS} tokens. Ask for fewer."
            )
        if message.offset >= len(message.prompt_ids):
            raise Rejection(400, "offset: must be less than the number of prompt_ids.")
        request = await asyncio.to_thread(self._checked, message)
        reply: dict[str, Any] = {}

        def admit() -> None:  # an update fails every request that is under way, so this version makes all the tokens
            self._check_version(message.version)
            reply["version"] = self.version

        samples = await self._driver.generate(request, admit)
        reply["samples"] = [{name: getattr(sample, name) for name in SAMPLE_FIELDS} for sample in samples]
        return reply | {"counts": vars(self._driver.take_counts())}

    def describe(self) -> dict[str, Any]:
        """The reply to /info."""
        mode = self._model.policy.backend
        return {
            "version": self._incoming or self.version,
            "kernels": "exact" if mode.kernels.EXACT else "stock",
            "dtype": str(mode.dtype).removeprefix("torch."),
            "on_gpu": torch.cuda.is_available(),
            "nccl": describe_nccl(),
            "shapes": self._shapes,
        }

    def begin_update(self, message: messages.Update) -> None:
        """Fail the requests that are under way, and serve none until the update has ended."""
        device = self._model.policy.device
        # The cache and its graphs stay, unless their memory is needed for the weights that arrive.
        has_room = device.type == "cuda" and free_bytes(device) >= PARTS_IN_MEMORY * self.max_upload_bytes
        replaced = Rejection(409, f"The weights were replaced by version {message.version}.")
        self._driver.reset(replaced, spare_bytes=inf if has_room else 0)
        self._incoming = message.version
        self._missing = set(self._shapes)

    def load_folder(self, message: messages.FromDisk) -> None:
        """Load weights from the safetensors files of a folder."""
        self._expect(message)
        try:
            files = sorted(path for path in Path(message.folder).glob("*.safetensors") if path.is_file())
            if not files:
                raise Rejection(400, f"The server sees no weights in {message.folder}. Is that file system shared?")
            for path in files:
                with safe_open(path, "pt") as file:
                    self._load((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
        except (OSError, ValueError, SafetensorError) as error:
            raise Rejection(400, f"The weights cannot be read: {error}") from None

    def load_upload(self, message: messages.Update, body: bytes) -> None:
        """Load weights from the bytes of a safetensors file."""
        self._expect(message)
        if int.from_bytes(body[:8], "little") > self.max_json_bytes:
            raise Rejection(400, "The body is not in the safetensors format, or its header is too large.")
        self._load(read_upload(body).items())

    def join_group(self, message: messages.Invitation) -> None:
        """Join a trainer's group for broadcasts, and leave any other."""
        if message.backend == "nccl" and not torch.cuda.is_available():
            raise Rejection(400, "This server has no GPU for NCCL.")
        try:
            self._receiver = Receiver(**message.model_dump())
            self._group = message.name
        except (OSError, RuntimeError, ValueError) as error:
            raise Rejection(424, f"The trainer's group cannot be joined: {error}") from None

    def receive(self, message: messages.FromBroadcast) -> None:
        """Load weights from a broadcast."""
        self._expect(message)
        if self._receiver is None:
            raise Rejection(409, "The server has joined no group.")
        if message.group != self._group:  # each side would wait in a group that the other is not in
            raise Rejection(423, "The server has joined the group of another trainer.")
        if unknown := set(message.names) - set(self._shapes):
            raise Rejection(400, f"The model has no weight {min(unknown)}.")
        try:
            self._load(self._receiver.receive([(name, self._shapes[name]) for name in message.names], "float32"))
        except RuntimeError as error:
            self._receiver = None
            raise Rejection(424, f"The broadcast broke off: {error}") from None

    def end_update(self, message: messages.EndUpdate) -> None:
        """Serve the new version, if all its weights have come."""
        self._expect(message)
        if self._missing:
            raise Rejection(400, f"The update lacks {len(self._missing)} weights, such as {min(self._missing)}.")
        engine = self._model.engine
        engine.stops = Stops(frozenset(message.stop_token_ids), engine.stops.tokenizer)
        self.version = message.version
        self._incoming = None

    def _checked(self, message: messages.Generate) -> Request:
        """Read a request's images. One that does not fit its tokens would fail the other requests of its pass."""
        try:
            request = message.to_request()
            files = [image.file for image in request.context.images]
            if files and self._processor.obstacle:
                raise InputError(self._processor.obstacle)
            found = self._processor.locate(request.context.ids, files)
        except InputError as error:
            raise Rejection(400, f"images: {error}") from None
        if found != request.context or any(image.stop == len(found) for image in found.images):
            raise Rejection(400, "images: each must span its placeholders, and the prompt must end with text.")
        return request

    def _check_version(self, wanted: str | None) -> None:
        if self._incoming:
            raise Rejection(409, f"Weight version {self._incoming} has not arrived in full.")
        if wanted not in (None, self.version):
            raise Rejection(409, f"The server holds weight version {self.version}, not {wanted}.")

    def _expect(self, message: messages.Update) -> None:
        if message.version != self._incoming:
            raise Rejection(409, f"No update to version {message.version} has begun.")

    def _load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            if self._shapes.get(name) != tuple(weight.shape) or weight.dtype != torch.float32:
                raise Rejection(400, f"The model has no {weight.dtype} weight {name} of shape {tuple(weight.shape)}.")
            self._model.load([(name, weight)])
            self._missing.discard(name)


def read_upload(body: bytes) -> dict[str, Tensor]:
    """Read the weights in a request's body. Raises Rejection unless it is well formed, and all of them are float32."""
    refusal = "The body is not float32 weights in the safetensors format"
    try:
        weights = safetensors.torch.load(body)
    except (SafetensorError, KeyError, RuntimeError, TypeError) as error:  # PyTorch lacks some types and shapes
        raise Rejection(400, f"{refusal}: {error}") from None
    for name, weight in weights.items():
        if weight.dtype != torch.float32:
            raise Rejection(400, f"{refusal}: {name} is {weight.dtype}")
    return weights
