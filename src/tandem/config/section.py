"""What the sections of the config are built from."""

import os
from enum import Enum, auto
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class PathKind(Enum):
    """Marks a key whose value may hold a path. `load_config` makes that path absolute."""

    LOCAL = auto()  # always a file or a folder
    OR_NAME = auto()  # a file or a folder, or else a name on the hub, or for data `file.py:name`
    CODE = auto()  # `file.py:name`, or an MCP server's command; any other name stays as it is
    PROGRAM = auto()  # a path, or a bare name that is looked up on PATH


_PathText = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    Field(min_length=1),
]
LocalPath = Annotated[_PathText, PathKind.LOCAL]
Location = Annotated[_PathText, PathKind.OR_NAME]
Code = Annotated[_PathText, PathKind.CODE]
Program = Annotated[_PathText, PathKind.PROGRAM]

# The bounds lie far beyond any real run. They keep each number, and what is computed from it, within its type.
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
CountOrZero = Annotated[int, Field(ge=0, le=2**31 - 1)]
SmallCount = Annotated[int, Field(ge=1, le=2**16)]
SmallCountOrZero = Annotated[int, Field(ge=0, le=2**16)]
Steps = Annotated[int, Field(ge=1, le=10**15)]
Threshold = Annotated[int, Field(ge=1, le=2**63 - 1)]  # only ever compared with, so `sys.maxsize` can mean "never"
ThresholdOrZero = Annotated[int, Field(ge=0, le=2**63 - 1)]
Positive = Annotated[float, Field(ge=1e-30, le=1e30)]
NonNegative = Annotated[float, Field(ge=0, le=1e30)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(ge=1e-30, le=1)]
MIN_TEMPERATURE = 1e-6
Temperature = Annotated[float, Field(ge=MIN_TEMPERATURE, le=1e6)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Gibibytes = Annotated[float, Field(gt=0, le=1e6)]


# TOML has no null, so a key that may be None must also default to None, or a saved config would lose the value.
class Section(BaseModel):
    """A part of the config, which refuses unknown keys and values of another type."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_assignment=True,
        hide_input_in_errors=True,  # a value may hold a key
    )
