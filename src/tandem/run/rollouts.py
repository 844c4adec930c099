"""The files in rollouts/ and evals/, which have a line for each sample."""

import json
import math
from pathlib import Path
from typing import Any

from tandem.system import storage
from tandem.system.digest import to_json
from tandem.system.terminal import question
from tandem.types import Episode, Group, Prompt, Spans, TrainRow

LONGEST_COLUMN = 2000  # characters that are saved with the samples; a row may hold megabytes of test cases


def write_samples(path: Path, groups: list[Group], tokenizer: Any = None) -> None:
    """Write a JSON Lines file with a line for each sample."""
    lines = (
        _rollout(index, group, sample, tokenizer) for index, group in enumerate(groups) for sample in group.samples
    )
    with storage.writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_text(path, "".join(map(json_line, lines)))


def json_line(values: dict[str, Any]) -> str:
    """One line of a JSON Lines file. NaN becomes null, and what JSON cannot hold at all becomes text."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in values.items()
    }
    return json.dumps(finite, default=str) + "\n"


def _is_chat(prompt: Prompt) -> bool:
    """Whether there is more to the prompt than one text."""
    return prompt.content not in (question(prompt), [{"role": "user", "content": question(prompt)}])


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
    is_new_prompt = sample is first or sample.prompt.ids != first.prompt.ids
    main, *forks = sample.rows or [TrainRow(sample.prompt.tokens, [], logprobs={"sampler": []})]
    line = {
        "group": index,
        "source": group.prompt.where,
        **({"source_name": group.prompt.source_name} if group.prompt.source_name else {}),
        **({"prompt": question(sample.prompt)} if is_new_prompt else {}),
        **({"chat": json.loads(to_json(sample.prompt.content))} if is_new_prompt and _is_chat(sample.prompt) else {}),
        **({"columns": _columns(group.prompt)} if sample is first else {}),
        **_tokens(main, sample.advantage, tokenizer),
        "completion": sample.text,
        "finish_reason": sample.finish_reason,
        "reward": sample.reward,
        "rewards": sample.rewards,
        "advantage": sample.advantage,
        "weight_version": main.weight_version,
        **({"extras": sample.extras} if sample.extras else {}),
    }
    if sample.spans is not None:
        line |= {"messages": sample.messages, **_marked(main, sample.spans[0] if sample.spans else [])}
        if forks:
            line["forks"] = [
                _tokens(row, sample.advantage, tokenizer) | _marked(row, spans)
                for row, spans in zip(forks, sample.spans[1:], strict=True)
            ]
    return line | {name: reason for name in ("failure", "skipped") if (reason := getattr(sample, name))}


def _tokens(row: TrainRow, advantage: float, tokenizer: Any) -> dict[str, Any]:
    line = {"prompt_ids": row.prompt.ids, "completion_ids": row.ids, "logprobs": row.spread(row.logprobs["sampler"])}
    if "teacher" in row.logprobs:
        line["teacher_logprobs"] = row.spread(row.logprobs["teacher"])
    if any(value != advantage for value in row.advantages):
        line["advantages"] = row.spread(row.advantages)
        if getattr(tokenizer, "is_fast", False):  # for the report, which shades the tokens and has no tokenizer
            from tokenizers.decoders import DecodeStream

            stream = DecodeStream(skip_special_tokens=False)
            line["token_texts"] = [stream.step(tokenizer.backend_tokenizer, token) or "" for token in row.ids]
    return line


def _marked(row: TrainRow, spans: Spans) -> dict[str, Any]:
    return {"loss_mask": list(map(bool, row.spread(row.loss_mask))), "spans": spans}
