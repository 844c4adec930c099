"""What the pool asks of a server, whichever engine it runs."""

import bisect
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tandem.engine.completion import Stops
from tandem.errors import Diverged, TandemError
from tandem.model.loading import decode
from tandem.servers.clients.connection import Connection, ServerFailed
from tandem.types import EngineCounts, FinishReason, Request, Sampling, Turn

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Description:
    """What a server says of itself, which decides how weights can reach it."""

    workers: int = 1  # processes behind the URL that each receive a broadcast
    replicas: int = 1  # whole models behind the URL
    on_gpu: bool = False
    nccl: tuple[dict[str, str], ...] = ()  # `describe_nccl` of the processes that can tell
    context: int | None = None  # the longest sequence that vLLM or SGLang holds
    no_broadcast: str | None = None  # why it cannot take one
    takes_adapters: bool = False  # from a peft folder
    mode: tuple[str, str] | None = None  # the built-in engine's kernels and dtype
    shapes: Shapes | None = None  # what an update of the built-in engine must hold


@dataclass(frozen=True)
class Version:
    """Names one set of weights, so that a server can say which it holds."""

    number: int
    trainer: str  # tells this trainer's weights from those of an earlier one, or of another
    is_adapter: bool = False  # for vLLM or SGLang, which then keep their base weights

    def __str__(self) -> str:
        return f"tandem-{'adapter-' * self.is_adapter}{self.trainer}-{self.number}"

    @staticmethod
    def replaced_the_base(held: object) -> bool:
        """Whether the version that a server holds is whole weights from a trainer, and not an adapter."""
        return str(held).startswith("tandem-") and not str(held).startswith("tandem-adapter-")


class ServerClient(ABC):
    """Speaks to one server over HTTP. A weight update is `begin_update`, one of the ways to load, and `end_update`."""

    NAME: str
    PING = "/health"  # answers at once, however busy the engine is
    TAKES_TRIAL = True  # it joins a group as a `Receiver`, and so can try a first broadcast

    def __init__(self, connection: Connection, stops: Stops) -> None:
        self.connection = connection
        self.stops = stops
        self.version = Version(0, "none")

    async def check_ready(self, timeout: float) -> None:
        """Raise ServerFailed unless the server can take requests."""
        await self.connection.get("/health", timeout)

    @abstractmethod
    async def describe(self) -> Description:
        """Ask the server about itself. It comes first, and again whenever the server may have been replaced."""

    @abstractmethod
    async def held_version(self) -> str | None:
        """Ask which version of the weights the server holds."""

    @abstractmethod
    async def generate(self, request: Request) -> list[Turn]:
        """Sample a request's completions from the weights of `version`."""

    @abstractmethod
    async def begin_update(self) -> None:
        """Begin a weight update. It ends whatever is running, such as the requests of a trainer that has died."""

    @abstractmethod
    async def load_folder(self, folder: Path) -> None:
        """Have the server read weights from a folder of safetensors files."""

    @abstractmethod
    async def join_group(self, invitation: dict[str, Any]) -> None:
        """Have the server join the trainer's process group. `invitation` holds the arguments of `Receiver`."""

    @abstractmethod
    async def receive(self, buckets: list[Shapes], dtype: str) -> None:
        """Have the server receive a broadcast of each tensor, in order."""

    @abstractmethod
    async def end_update(self) -> None:
        """End a weight update. Afterwards the server holds `version`, and nothing cached from other weights."""

    def take_counts(self) -> EngineCounts | None:
        """What the server has reported since the last call. Only the built-in engine reports anything."""
        return None

    async def load_adapter(self, folder: Path) -> None:
        """Have the server read a peft adapter folder, if its description says that it takes adapters."""
        raise NotImplementedError

    async def upload(self, safetensors: bytes) -> None:
        """Send weights in the body of a request, if the engine takes uploads."""
        raise NotImplementedError

    async def sleep(self) -> None:
        """Have a server that shares the trainer's GPUs give up their memory."""
        raise NotImplementedError

    async def wake(self) -> None:
        """Have it take that memory again."""
        raise NotImplementedError

    async def detach(self) -> None:  # noqa: B027
        """Leave a server that will outlive the run as it should be for the next."""

    async def own_adapters(self) -> list[str]:
        """List the adapters that a trainer has loaded into vLLM or SGLang, which list them alike."""
        served = (await self.connection.get("/v1/models"))["data"]
        return [model["id"] for model in served if model["id"].startswith("tandem-") and model.get("parent")]

    def check_version(self, held: object) -> None:
        """Raise an error unless the version that the server holds is the one that it was sent."""
        if held == str(self.version):
            return
        if held in (None, "default"):
            raise ServerFailed(f"has lost weight version {self.version.number}, as if it had been restarted")
        raise TandemError(
            f"The server at {self.connection.url} holds weight version {held}, not {self.version}, so its samples "
            "cannot be used. Is another trainer attached to it?"
        )

    def to_turn(self, request: Request, ids: list[int], logprobs: list[float], reason: str) -> Turn:
        """Make a turn of another engine's completion, ended where the built-in one would have ended it."""
        sampling = request.sampling
        if reason not in ("stop", "length") or not ids or len(ids) != len(logprobs):
            raise ServerFailed(f"gave {len(ids)} tokens and {len(logprobs)} log-probabilities, ending with {reason!r}")
        if not all(isinstance(value, float | int) and math.isfinite(value) for value in logprobs):
            raise Diverged("The model's logits are not finite: training has diverged. Lower optimizer.lr.")
        stop = self._first_stop(ids[: sampling.max_new_tokens], sampling)
        if not stop and reason == "length" and len(ids) < sampling.max_new_tokens:
            raise TandemError(
                f"The server at {self.connection.url} cut a completion to {len(ids)} of {sampling.max_new_tokens} "
                "tokens. Give it a longer context, or lower data.max_prompt_tokens or rollout.max_new_tokens."
            )
        end = stop or sampling.max_new_tokens
        ending: FinishReason = "stop" if stop or reason == "stop" else "length"
        # They report no entropy. Surprise at the sampled tokens is an estimate of it.
        return Turn(request.context, ids[:end], logprobs[:end], ending, self.version.number, -sum(logprobs[:end]))

    def _first_stop(self, ids: list[int], sampling: Sampling) -> int | None:
        """The length of the shortest beginning that holds a stop token or a stop text."""

        def has_stop(length: int) -> bool:
            if not self.stops.token_ids.isdisjoint(ids[:length]):
                return True
            text = sampling.stop and decode(self.stops.tokenizer, ids[:length], clean_up_tokenization_spaces=False)
            return any(stop in text for stop in sampling.stop)

        return bisect.bisect(range(len(ids)), False, key=has_stop) if has_stop(len(ids)) else None
