"""The files in rollouts/ and evals/. They have a line for each sample, with all that an update needs of it."""

import functools
import itertools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tandem.errors import TandemError
from tandem.monitor.reading import IMAGES
from tandem.run.migration import upgrade_rollout
from tandem.system import storage
from tandem.system.digest import to_json
from tandem.system.images import image_type
from tandem.system.terminal import question
from tandem.types import Episode, Group, Image, ImageFile, Prompt, Spans, Tokens, TrainRow, samples_of

LONGEST_COLUMN = 2000  # characters that are saved with the samples; a row may hold megabytes of test cases
AS_IN_EPISODE = (
    "finish_reason", "messages", "reward", "rewards", "extras", "advantage", "failure", "skipped", "tool_calls",
)  # fmt: skip


def samples_file(folder: Path, step: int) -> Path:
    """Name a step's file in rollouts/ or evals/."""
    return folder / f"step-{step:06d}.jsonl"


def write_samples(path: Path, groups: list[Group], tokenizer: Any = None) -> None:
    """Write a JSON Lines file with a line for each sample."""
    lines = (
        _rollout(index, group, sample, tokenizer) for index, group in enumerate(groups) for sample in group.samples
    )
    with storage.writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_text(path, "".join(map(json_line, lines)))


def write_images(run_dir: Path, groups: list[Group]) -> None:
    """Keep each image of these samples once, so that their step can be repeated whatever becomes of the data."""
    rows = (row for sample in samples_of(groups) for row in sample.rows)
    for file in {image.file for row in rows for image in (*row.prompt.images, *row.images)}:
        path = run_dir / IMAGES / _name_of(file)
        if not path.exists() or path.stat().st_size != len(file.data):  # a kill may have cut it short
            with storage.writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(file.data)


def read_samples(path: Path) -> list[Group]:
    """Rebuild the groups of a file. Their episodes have rows that are ready to train on, and no turns."""
    try:
        lines = [upgrade_rollout(json.loads(line)) for line in path.read_bytes().splitlines()]
        if not lines:
            raise ValueError("it is empty")
        read = functools.cache(lambda name: ImageFile.of((path.parents[1] / IMAGES / Path(name).name).read_bytes()))
        return [_group_of(list(own), read) for _, own in itertools.groupby(lines, lambda line: line["group"])]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise TandemError(f"{path} cannot be read ({error!r:.200}). Restore it.") from None


def json_line(values: dict[str, Any]) -> str:
    """One line of a JSON Lines file. NaN becomes null, and what JSON cannot hold at all becomes text."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in values.items()
    }
    return json.dumps(finite, default=str) + "\n"


def _columns(prompt: Prompt) -> dict[str, Any]:
    """The row as JSON can hold it, without the column that is just the prompt."""
    columns = json.loads(to_json(prompt.columns), parse_constant=lambda _: None)
    as_prompt = (prompt.content, question(prompt), [{"role": "user", "content": question(prompt)}])
    columns.pop(next((name for name, value in columns.items() if value in as_prompt), None), None)
    for name, value in columns.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if len(text) > LONGEST_COLUMN:
            columns[name] = f"{text[:LONGEST_COLUMN]}..."
    return columns


def _rollout(index: int, group: Group, sample: Episode, tokenizer: Any) -> dict[str, Any]:
    first = group.samples[0]
    is_new_prompt = sample is first or sample.prompt.tokens != first.prompt.tokens
    main, *forks = sample.rows or [TrainRow(sample.prompt.tokens, [], logprobs={"sampler": []})]
    line = {
        "group": index,
        "source": group.prompt.where,
        **({"source_name": group.prompt.source_name} if group.prompt.source_name else {}),
        **(_asked(sample.prompt) if is_new_prompt else {}),
        **({"columns": _columns(group.prompt)} if sample is first else {}),
        **_tokens(main, sample.advantage, tokenizer),
        "completion": sample.text,
        "finish_reason": sample.finish_reason,
        "reward": sample.reward,
        "rewards": sample.rewards,
        "advantage": sample.advantage,
        "weight_version": main.weight_version,
        **({"extras": sample.extras} if sample.extras else {}),
        **({"tool_calls": sample.tool_calls} if sample.tool_calls else {}),
    }
    if sample.spans is not None:
        line |= {"messages": sample.messages, **_marked(main, sample.spans[0] if sample.spans else [])}
        if forks:
            line["forks"] = [
                _tokens(row, sample.advantage, tokenizer) | _marked(row, spans)
                for row, spans in zip(forks, sample.spans[1:], strict=True)
            ]
    if sample.failure or sample.skipped:
        line |= {"failure": sample.failure, "skipped": sample.skipped}
    return line


def _asked(prompt: Prompt) -> dict[str, Any]:
    """Give the text of a prompt, and the whole chat if it has more than that."""
    text = question(prompt)
    is_plain = prompt.content in (text, [{"role": "user", "content": text}])
    return {"prompt": text} if is_plain else {"prompt": text, "chat": json.loads(to_json(prompt.content))}


def _tokens(row: TrainRow, advantage: float, tokenizer: Any) -> dict[str, Any]:
    line = {"prompt_ids": row.prompt.ids, "completion_ids": row.ids, "logprobs": row.spread(row.logprobs["sampler"])}
    if images := row.whole.images:
        line["images"] = [{"start": each.start, "length": each.length, "file": _name_of(each.file)} for each in images]
    if "teacher" in row.logprobs:
        line["teacher_logprobs"] = row.spread(row.logprobs["teacher"])
    if any(value != advantage for value in row.advantages):
        line["advantages"] = row.spread(row.advantages)
        if getattr(tokenizer, "is_fast", False):  # for the report, which shades the tokens and has no tokenizer
            from tokenizers.decoders import DecodeStream

            stream = DecodeStream(skip_special_tokens=False)
            line["token_texts"] = [stream.step(tokenizer.backend_tokenizer, token) or "" for token in row.ids]
    return line


def _name_of(file: ImageFile) -> str:
    return f"{file.digest}.{image_type(file)}"


def _marked(row: TrainRow, spans: Spans) -> dict[str, Any]:
    return {"loss_mask": list(map(bool, row.spread(row.loss_mask))), "spans": spans}


def _group_of(lines: list[dict[str, Any]], read: Callable[[str], ImageFile]) -> Group:
    first = lines[0]

    def prompt_of(line: dict[str, Any]) -> Prompt:
        asked = line if "prompt" in line else first
        content = asked.get("chat", asked["prompt"])
        images = _row_of(line, line, read).prompt.images
        return Prompt(
            line["prompt_ids"], content, first["columns"], line["source"], line.get("source_name", ""), images
        )

    def episode_of(line: dict[str, Any]) -> Episode:
        parts = [line, *line.get("forks", [])]
        return Episode(
            prompt_of(line),
            turns=[],
            rows=[_row_of(part, line, read) for part in parts],
            text=line["completion"],
            spans=[part["spans"] for part in parts] if "spans" in line else None,
            **{name: line[name] for name in AS_IN_EPISODE if name in line},
        )

    return Group(prompt_of(first), list(map(episode_of, lines)))


def _row_of(part: dict[str, Any], line: dict[str, Any], read: Callable[[str], ImageFile]) -> TrainRow:
    """Rebuild the row of a line, or of a `part` that is one of its forks."""
    sampled = [logprob is not None for logprob in part["logprobs"]]
    if len(sampled) != len(part["completion_ids"]):
        raise ValueError("a sample has not as many logprobs as completion_ids")
    images = tuple(Image(each["start"], each["length"], read(each["file"])) for each in part.get("images", ()))
    prompt = Tokens(part["prompt_ids"], tuple(image for image in images if image.start < len(part["prompt_ids"])))
    later = tuple(image.moved(-len(prompt)) for image in images[len(prompt.images) :])
    row = TrainRow(prompt, part["completion_ids"], sampled, line["weight_version"], images=later)
    for model, key in (("sampler", "logprobs"), ("teacher", "teacher_logprobs")):
        if key in part:
            row.logprobs[model] = row.where_sampled(part[key])
    row.advantages = row.where_sampled(part.get("advantages", itertools.repeat(line["advantage"])))
    row.loss_mask = row.where_sampled(part.get("loss_mask", sampled))
    return row
