"""What the built-in server accepts."""

import re
from dataclasses import fields
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from tandem.types import Request, Sampling, Tokens

MAX_SAMPLES = 2**14
MAX_JSON_BYTES = 2**24
MAX_VALUES = 2**21
MAX_STRINGS = 2**17
MAX_PARTS = 128  # lists, objects and keys together, which also bounds the nesting
MAX_STOPS = 1024
BUCKET_BYTES = 2**27  # weights travel in parts of at most this size, but for a single larger tensor

TokenId = Annotated[int, Field(ge=0, lt=2**63)]
Name = Annotated[str, Field(min_length=1, max_length=4096)]
FIRST_ERROR_ONLY = Field(fail_fast=True)  # an error for each item of a long list would take gigabytes

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class Rejection(Exception):
    """Refuses a request, with an HTTP status and a reason."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def check_size(body: bytes, values: int, parts: int = MAX_PARTS) -> None:
    """Refuse JSON that has too much in it, before it is parsed. Parsed, a value takes up to 100 times its bytes."""
    if body.count(b'"') > 2 * MAX_STRINGS:
        raise Rejection(400, f"body: has more than {MAX_STRINGS} strings.")
    outline = _STRING.sub(b"", body)
    if sum(map(outline.count, b"[{:")) > parts:
        raise Rejection(400, f"body: has more than {parts} lists, objects and keys, or nests them too deeply.")
    if outline.count(b",") >= values:
        raise Rejection(400, f"body: has more than {values} values. A prompt must fit the model's context.")


class Message(BaseModel):
    """The JSON body of a request, checked strictly."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Generate(Message):
    """Asks for samples of one prompt."""

    prompt_ids: Annotated[list[TokenId], Field(min_length=1), FIRST_ERROR_ONLY]
    max_new_tokens: Annotated[int, Field(ge=1)]
    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    # Beyond these bounds the logits overflow, which would fail the whole batch.
    temperature: Annotated[float, Field(ge=0, le=0)] | Annotated[float, Field(ge=1e-12, le=1e12)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0, lt=2**63)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    stop: Annotated[tuple[Name, ...], Field(max_length=MAX_STOPS), FIRST_ERROR_ONLY] = ()
    first_sample: Annotated[int, Field(ge=0, lt=2**63)] = 0
    offset: Annotated[int, Field(ge=0)] = 0
    version: Name | None = None

    def to_request(self) -> Request:
        """The same request, as the engine takes it."""
        sampling = Sampling(**{field.name: getattr(self, field.name) for field in fields(Sampling)})
        return Request(Tokens(self.prompt_ids), self.samples, self.seed, sampling, self.first_sample, self.offset)


class Update(Message):
    """Names the version of the weights that a step of an update belongs to."""

    version: Name


class FromDisk(Update):
    """Asks the server to read weights from a folder."""

    folder: Name


class FromBroadcast(Update):
    """Asks the server to receive these weights by broadcast, in order."""

    names: Annotated[list[Name], FIRST_ERROR_ONLY]


class EndUpdate(Update):
    """Ends an update, and gives the tokens that end a sample."""

    stop_token_ids: Annotated[list[TokenId], FIRST_ERROR_ONLY]


class Invitation(Message):
    """Asks the server to join the trainer's process group."""

    host: Name
    port: Annotated[int, Field(ge=1, le=65535)]
    name: Name
    size: Literal[2]
    backend: Literal["gloo", "nccl"]
    seconds: Annotated[float, Field(gt=0, le=1e9)]
