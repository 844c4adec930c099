"""The tools that a model may call, and their JSON schemas."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from tandem.errors import InputError


@dataclass(frozen=True)
class Tool:
    """A function, and what the model is told about it."""

    function: Callable[..., Any]
    schema: dict[str, Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Tool":
        """The tool for a typed function or method."""
        return cls(function, schema_of(function))

    @property
    def name(self) -> str:
        """What the model calls it."""
        return self.schema["function"]["name"]


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    """The tools by their names, which must differ."""
    found: dict[str, Tool] = {}
    for tool in tools:
        if found.setdefault(tool.name, tool) is not tool:
            raise InputError(f"rollout.tools: two tools are called {tool.name!r}. Rename one.")
    return found


def schema_of(tool: Any) -> dict[str, Any]:
    """The JSON schema of a function as TRL writes it, or a given schema in the same wrapping."""
    if callable(tool):
        return _function_schema(getattr(tool, "__func__", tool))
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"tools: {tool!r:.80} is neither a function nor a schema with a name.")
    return tool if "function" in tool else {"type": "function", "function": tool}


def names_in(schema: Any) -> Iterator[str]:
    """List the names of the properties, and the allowed values, at any depth of a JSON schema."""
    if isinstance(schema, dict):
        properties, values = schema.get("properties"), schema.get("enum")
        yield from properties if isinstance(properties, dict) else ()
        yield from (value for value in values if isinstance(value, str)) if isinstance(values, list) else ()
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        yield from names_in(part)


@functools.lru_cache(maxsize=1024)
def _function_schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    name = getattr(function, "__name__", None)
    if name is None or not name.isidentifier():
        raise InputError(f"rollout.tools: {function!r:.80} has no name. Define it with `def`.")
    try:
        return get_json_schema(function)
    except TypeHintParsingException as error:
        raise InputError(
            f"rollout.tools: {name}: {error}. Give each argument a type hint that JSON can hold."
        ) from None
    except DocstringParsingException:  # it wants every argument described
        parameters = _parameters_from_types(function)
    described = {"name": name, "description": inspect.getdoc(function) or "", "parameters": parameters}
    return {"type": "function", "function": described}


def _parameters_from_types(function: Any) -> dict[str, Any]:
    is_method = next(iter(inspect.signature(function).parameters), None) == "self"
    unbound: Any = functools.partial(function, None) if is_method else function
    try:
        schema = TypeAdapter(unbound).json_schema()
    except PydanticUserError as error:
        cause = error.message.partition(".")[0]
        raise InputError(f"rollout.tools: {function.__name__}: {cause}. Use types that JSON can hold.") from None
    properties = {
        name: {key: value for key, value in described.items() if key != "title"}
        for name, described in schema.get("properties", {}).items()
    }
    return {"type": "object", "properties": properties} | {k: schema[k] for k in ("required", "$defs") if k in schema}
