"""Dotted keys such as `rewards.0.weight`: sets them, reads their values from flags, and explains their mistakes."""

import json
import tomllib
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tandem.config.schema import Config
from tandem.config.section import Section
from tandem.config.sources import ONE, SEVERAL
from tandem.errors import InputError, did_you_mean

# What people call these settings in other trainers.
OTHER_NAMES = {
    "learning_rate": "optimizer.lr",
    "num_generations": "rollout.group_size",
    "max_completion_length": "rollout.max_new_tokens",
    "max_prompt_length": "data.max_prompt_tokens",
    "loss_type": "algorithm.loss",
    "num_iterations": "algorithm.iterations",
    "max_steps": "run.steps",
    "output_dir": "run.dir",
    "batch_size": "rollout.prompts_per_step",
    "gradient_checkpointing": "trainer.activation_checkpointing",
    "r": "lora.rank",
}
# Pydantic would name only one of the kinds of value that these take.
EITHER_KIND = {
    "data.chat": "should be 'auto', true or false",
    "trainer.micro_batch_tokens": "should be 'auto' or a whole number from 1 to 2147483647",
}


def all_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each key with its pydantic field, sections too. A list of sections appears without an index."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for kind in _sections_in(field.annotation):
            yield from all_keys(kind, f"{prefix}{name}.")


def parts_of(annotation: Any) -> list[Any]:
    """A type, and all the types, choices and marks inside it."""
    return [annotation, *(part for inner in typing.get_args(annotation) for part in parts_of(inner))]


def _sections_in(annotation: Any) -> list[type[Section]]:
    return [part for part in parts_of(annotation) if isinstance(part, type) and issubclass(part, Section)]


def leaves(values: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no list or section, with its dotted key."""
    if not isinstance(values, Mapping | list | tuple):
        yield key, values
        return
    for name, value in values.items() if isinstance(values, Mapping) else enumerate(values):
        yield from leaves(value, f"{key}.{name}" if key else str(name))


def set_key(values: Any, key: str, value: Any) -> None:
    """Sets a dotted key in a config that is not checked yet, and makes the sections on the way."""
    parts = key.split(".")
    for depth, part in enumerate(parts):
        parent = ".".join(parts[:depth])
        index = int(part) if part.isdecimal() and len(part) < 10 else None
        if isinstance(values, list):
            if index is None or index > len(values):
                raise InputError(f"{key}: {parent} is a list of {len(values)}. Give an index, as in {parent}.0.")
            values.extend([None] * (index == len(values)))
        elif not isinstance(values, dict):
            raise InputError(f"{key}: {parent} is not a section. Remove `.{part}`.")
        place: Any = index if isinstance(values, list) else part
        if depth == len(parts) - 1:
            values[place] = value
        elif (values[place] if isinstance(values, list) else values.get(place)) is None:
            values[place] = [] if parts[depth + 1].isdecimal() or parts[: depth + 1] == ["rewards"] else {}
        values = values[place]


def parse_value(key: str, text: str) -> Any:
    """The first reading of a flag's text that suits its key. So `--run.dir 7` is text and `--run.seed 7` a number."""
    literals: list[Any] = []
    for read in (
        lambda: tomllib.loads(f"value = {text}")["value"],
        lambda: json.loads(text.lower() if text.isalpha() else text),
        lambda: float(text),
    ):
        with suppress(ValueError, RecursionError):
            literals.append(read())
    field = dict(all_keys()).get(without_indices(key.split(".")))
    if field is not None and not key.rpartition(".")[2].isdecimal():
        unset = [None] if text.lower() in ("none", "null") else []
        if literals and isinstance(literals[0], list) and _sections_in(field.annotation):
            return literals[0]  # a list of sources with a mistake in it is still no file's name
        for reading in (*unset, text, *literals, [text]):
            with suppress(ValidationError):
                TypeAdapter(field.annotation).validate_python(reading, strict=True)
                return reading
    return literals[0] if literals else text


def explain(error: ValidationError) -> str:
    """A line for each key that is wrong, with the fix. It quotes no free-form value, which may hold a credential."""
    lines: dict[str, str] = {}
    keys = dict(all_keys())
    for problem in error.errors():
        path = [str(part) for part in problem["loc"] if part not in (ONE, SEVERAL)]
        given = problem["input"]
        if problem["type"] == "extra_forbidden":
            lines[".".join(path)] = f"unknown key.{_suggest_key(path, keys)}"
            continue
        while path and without_indices(path) not in keys:  # pydantic appends the member of a union
            path.pop()
        key = ".".join(path)
        if problem["type"] == "missing":
            lines["model.name" if key == "model" else key] = "is required. Set it to a hub name or a folder."
        elif problem["type"] == "value_error":
            lines[key] = f"{problem['ctx']['error']}.".replace("?.", "?")
        elif problem["type"] == "model_type":
            example = next(name for name in keys if name.startswith(f"{without_indices(path)}."))
            lines[key] = f"should be a section with keys such as {example}, not {_kind_of(given)}."
        else:
            field = keys[without_indices(path)]
            wanted = EITHER_KIND.get(key) or _wanted(problem)
            takes_text = any(part in (str, Any) for part in parts_of(field.annotation))
            is_safe = not (takes_text or _sections_in(field.annotation) or isinstance(given, list | dict))
            shown = f"{given!r:.200}" if is_safe else _kind_of(given)
            lines[key] = f"{wanted}, not {shown}.{_suggest_value(key, given, field, is_safe)}"
    return "\n".join(f"{key}: {line}" if key else line for key, line in lines.items())


def _wanted(problem: Any) -> str:
    """Pydantic's message, in which a bound such as 1e-30 would be written out in full."""
    if problem["type"] in ("too_short", "string_too_short"):
        return "should have some content"
    bound = next(iter(problem.get("ctx", {}).values()), None)
    message = problem["msg"].removeprefix("Input ")
    return f"{message.rpartition(' ')[0]} {bound:g}" if isinstance(bound, float) else message


def _kind_of(value: Any) -> str:
    kinds = {str: "text", list: "a list", dict: "a section", int: "a number", float: "a number", type(None): "null"}
    return kinds.get(type(value), f"a {type(value).__name__}")


def without_indices(path: Sequence[str]) -> str:
    """The key as `all_keys` has it: `rewards.weight` for the parts of `rewards.0.weight`."""
    return ".".join(part for part in path if not part.isdecimal())


def _suggest_key(path: list[str], keys: dict[str, Any]) -> str:
    name = path[-1].lower()
    section = without_indices(path[:-1])
    siblings = [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == section]
    elsewhere = [key for key in keys if key.rpartition(".")[2] == name and key.rpartition(".")[0] != section]
    if known := OTHER_NAMES.get(name) or min(elsewhere, key=lambda key: key.count("."), default=None):
        return f" Did you mean {known!r}?"
    return did_you_mean(name, siblings) or f" The keys here are {', '.join(siblings)}."


def _suggest_value(key: str, given: Any, field: Any, may_quote: bool) -> str:
    if key == "rewards":
        return " In TOML, write [[rewards]] with two pairs of brackets."
    if field.annotation in (str, str | None):
        return " Put it in quotes."
    if isinstance(given, str):
        parsed = parse_value(key, given[:200])
        if isinstance(parsed, list):
            return " Put it in brackets."
        if may_quote and isinstance(parsed, int | float):
            return f" Write it as {json.dumps(parsed)}."
        if hint := did_you_mean(given, [part for part in parts_of(field.annotation) if isinstance(part, str)]):
            return hint
    return f" {field.description}" if field.description else ""
