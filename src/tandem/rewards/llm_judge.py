"""The built-in reward `judge`: a language model behind an OpenAI-compatible endpoint scores each completion."""

import json
import math
import os
import re
from collections.abc import Sequence
from typing import Any

from tandem.data.columns import cell, plain
from tandem.data.template import Template
from tandem.errors import InputError
from tandem.rewards.builtin import count, require
from tandem.rewards.text import THINKING_CLOSES, Reply, text_of

TEMPLATE = (
    "Rate how well the response answers the request.\n\n"
    "<request>\n{prompt}\n</request>\n\n<response>\n{completion}\n</response>\n\n"
    'End your reply with "Score: X", where X is a number from 0 (useless) to 1 (perfect).'
)
FAULTS_KEYWORD = "tandem_judge_faults"  # under which a run passes a list, to learn why scores are missing
# These say how the endpoint is reached, and may change when a run is resumed.
CONNECTION_OPTIONS = ("base_url", "api_key_env", "concurrency", "retries", "max_failed_batches")

_NUMBER = r"(-?(?:\d{1,9}(?:\.\d+)?|\.\d+))(?![.,\-\u2013]?\d)"  # not the start of 0,8 or of the range 0-10
_LABELLED = re.compile(rf"(?:\b(?:score|rating|grade)\b[\s*\"':=>]*(?:is\b[\s*:]*)?|\[\[|\\boxed\{{){_NUMBER}", re.I)
_ALONE = re.compile(rf"[\s*]*(?:{_NUMBER}(?:\s*(?:/|out of)\s*\d+)?|(yes|no))[\s*.!]*", re.I)


def judge(
    completions: Sequence[Reply],
    *,
    model: str,
    base_url: str | None = None,
    prompt_template: str = TEMPLATE,
    api_key_env: str | None = None,
    request: dict[str, Any] | None = None,
    concurrency: int = 8,
    retries: int = 5,
    max_failed_batches: int = 3,
    timeout: float = 60.0,
    **kwargs: Any,
) -> list[float | None]:
    """The number that a language model gives each completion. None where it gives none, or cannot be reached."""
    from tandem.rewards.endpoint import Endpoint  # httpx is slow to import

    url = base_url or os.environ.get("OPENAI_BASE_URL", "")
    require(isinstance(model, str) and bool(model), "model", "the endpoint's name for a model", model)
    require(isinstance(url, str), "base_url", "text", url)
    require(isinstance(api_key_env, str | None), "api_key_env", "the name of an environment variable", api_key_env)
    require(isinstance(request, dict | None), "request", "a table, such as { max_tokens = 256 }", request)
    require(type(concurrency) is int and concurrency > 0, "concurrency", "a whole number from 1", concurrency)
    require(type(retries) is int and 0 <= retries <= 1000, "retries", "a whole number from 0 to 1000", retries)
    is_count = type(max_failed_batches) is int and max_failed_batches > 0
    require(is_count, "max_failed_batches", "a whole number from 1", max_failed_batches)
    require(type(timeout) in (int, float) and 0 < timeout < math.inf, "timeout", "seconds above 0", timeout)
    endpoint = Endpoint(url, api_key_env, concurrency, retries, timeout)
    questions = _questions(parse_template(prompt_template), completions, kwargs)
    if not questions:
        return []

    distinct = list(dict.fromkeys(questions))
    settings = {"model": model, "temperature": 0} | (request or {})
    asked = endpoint.ask([settings | {"messages": [{"role": "user", "content": text}]} for text in distinct])
    answers = list(map(dict(zip(distinct, asked, strict=True)).__getitem__, questions))
    scores = [None if answer.text is None else read_score(answer.text) for answer in answers]
    failures = sum(answer.text is None for answer in answers)
    count(judge, "failures", failures, kwargs)
    count(judge, "unreadable", scores.count(None) - failures, kwargs)
    count(judge, "retries", sum(answer.retries for answer in asked), kwargs)
    kwargs.get(FAULTS_KEYWORD, []).extend(
        answer.fault or (f"no score in {answer.text[-200:]!r}" if answer.text else "an empty or unfinished reply")
        for answer, score in zip(answers, scores, strict=True)
        if score is None
    )
    return scores


def read_score(reply: str) -> float | None:
    """The last labelled number after any thinking, or a reply that is only a number, yes or no. In doubt, None."""
    verdict = THINKING_CLOSES.split(reply)[-1]
    if labelled := _LABELLED.findall(verdict):
        return float(labelled[-1])
    if alone := _ALONE.fullmatch(verdict):
        return float(alone[1] or alone[2].lower() == "yes")
    return None


def parse_template(text: str) -> Template:
    """Check the option `prompt_template`."""
    require(isinstance(text, str), "prompt_template", "text", text)
    require("{completion}" in text, "prompt_template", "text with {completion} in it", text)
    try:
        template = Template(text)
    except InputError as error:
        raise InputError(str(error).replace("data.prompt_template", "`prompt_template`").rstrip(".")) from None
    require("completion" in template.columns, "prompt_template", "text with {completion} outside other braces", text)
    return template


def _questions(template: Template, completions: Sequence[Reply], keywords: dict[str, Any]) -> list[str]:
    columns = {name: values for name, values in keywords.items() if isinstance(values, list) and name != FAULTS_KEYWORD}
    known = {"prompt", "completion", *map(plain, columns)}
    for name in template.columns if completions else ():
        if known.isdisjoint((plain(name), plain(name.partition(".")[0]))):
            raise InputError(f"The judge's `prompt_template` has {{{name}}}, but the data has no such column.")
    questions = []
    for index, completion in enumerate(completions):
        row = {name: values[index] for name, values in columns.items()}
        row |= {"prompt": _as_text(row.get("prompts", "")), "completion": _as_text(completion)}
        values = (cell(row, name) for name in template.columns)
        questions.append(template.fill(["" if value is None else value for value in values]))
    return questions


def _as_text(chat: Reply) -> str:
    """Text and a single message as they are; a longer chat with the role before each message."""
    if isinstance(chat, str):
        return chat
    texts = []
    for message in chat:
        calls = [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls") or ()]
        text = "\n".join([text_of([{**message, "role": "assistant"}]), *calls])
        texts.append(text if len(chat) == 1 else f"{message.get('role', 'assistant')}: {text}")
    return "\n\n".join(texts)
