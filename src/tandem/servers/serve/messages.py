"""What the built-in server accepts."""

from dataclasses import fields
from typing import Annotated, Literal

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field

from tandem.system.images import read_image
from tandem.types import Image, Request, Sampling, Tokens

MAX_SAMPLES = 2**14
MAX_TOKENS = 2**24  # of all the samples of one request, each with its prompt
MAX_JSON_BYTES = 2**24
MAX_JSON_BYTES_WITH_IMAGES = 2**28
MAX_STOPS = 1024
BUCKET_BYTES = 2**27  # weights travel in parts of at most this size, but for a single larger tensor

TokenId = Annotated[int, Field(ge=0, lt=2**63)]
Name = Annotated[str, Field(min_length=1, max_length=4096)]
FIRST_ERROR_ONLY = Field(fail_fast=True)  # an error for each item of a long list would take gigabytes


class Rejection(Exception):
    """Refuses a request, with an HTTP status and a reason."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Message(BaseModel):
    """The JSON body of a request, checked strictly."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class PromptImage(Message):
    """An image's file, and the tokens of the prompt from its first placeholder to its last."""

    start: Annotated[int, Field(ge=0)]
    length: Annotated[int, Field(ge=1)]
    data: Base64Bytes


class Generate(Message):
    """Asks for samples of one prompt."""

    prompt_ids: Annotated[list[TokenId], Field(min_length=1), FIRST_ERROR_ONLY]
    images: Annotated[list[PromptImage], FIRST_ERROR_ONLY] = []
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
        context = Tokens(
            self.prompt_ids, tuple(Image(one.start, one.length, read_image(one.data)) for one in self.images)
        )
        return Request(context, self.samples, self.seed, sampling, self.first_sample, self.offset)


class Update(Message):
    """Names the version of the weights that a step of an update belongs to."""

    version: Name


class FromDisk(Update):
    """Asks the server to read weights from a folder."""

    folder: Name


class FromBroadcast(Update):
    """Asks the server to receive these weights by broadcast, in order."""

    group: Name  # the one that the trainer sends in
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
    trial: bool = False  # one number is broadcast at once
