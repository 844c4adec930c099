"""The built-in reward `judge`: a language model behind an OpenAI-compatible endpoint scores each completion."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tandem.data.columns import cell, plain
from tandem.data.template import Template
from tandem.errors import InputError, TandemError
from tandem.rewards.builtin import require, require_seconds, require_whole_number
from tandem.rewards.calls import RUNNING, report
from tandem.rewards.outcome import Missing, Score
from tandem.rewards.text import Reply, text_of
from tandem.rewards.verdict import read_score

TEMPLATE = (
    "Rate how well the response answers the request.\n\n"
    "<request>\n{prompt}\n</request>\n\n<response>\n{completion}\n</response>\n\n"
    'End your reply with "Score: X", where X is a number from 0 (useless) to 1 (perfect).'
)
# These say how the endpoint is reached, and may change when a run is resumed.
CONNECTION_OPTIONS = ("base_url", "api_key_env", "concurrency", "retries", "max_failed_batches")


def judge(
    completions: Sequence[Reply],
    columns_apart: Mapping[str, Any] | None = None,
    *,
    model: str,
    base_url: str | None = None,
    prompt_template: str = TEMPLATE,
    score_range: Sequence[float] | None = None,
    api_key_env: str | None = None,
    request: dict[str, Any] | None = None,
    concurrency: int = 8,
    retries: int = 6,
    max_failed_batches: int = 3,
    timeout: float = 60.0,
    **kwargs: Any,
) -> list[float | None]:
    """The number that a language model gives each completion. None where it gives none, or cannot be reached.

    Columns are keywords, as for any reward. Those that have an option's name, such as `request`, go in `columns_apart`.
    """
    from tandem.rewards.endpoint import Endpoint  # httpx is slow to import

    url = base_url or os.environ.get("OPENAI_BASE_URL", "")
    require(isinstance(model, str) and bool(model), "model", "the endpoint's name for a model", model)
    require(isinstance(url, str), "base_url", "text", url)
    require(isinstance(api_key_env, str | None), "api_key_env", "the name of an environment variable", api_key_env)
    require(
        isinstance(request, dict | None), "request", "a table, such as { max_tokens = 256 }", type(request).__name__
    )
    require(type(retries) is int and 0 <= retries <= 1000, "retries", "a whole number from 0 to 1000", retries)
    require_whole_number("concurrency", concurrency, least=1)
    require_whole_number("max_failed_batches", max_failed_batches, least=1)
    require_seconds("timeout", timeout)
    bounds = _bounds(score_range) if score_range is not None else (0.0, 1.0) if prompt_template == TEMPLATE else None
    endpoint = Endpoint(url, api_key_env, concurrency, retries, timeout)
    questions = _questions(parse_template(prompt_template), completions, {**kwargs, **(columns_apart or {})})
    if not questions:
        return []

    distinct = list(dict.fromkeys(questions))
    settings = {"model": model} | (request or {})
    asked = endpoint.ask([settings | {"messages": [{"role": "user", "content": text}]} for text in distinct])
    outages = [answer.fault for answer in asked if answer.is_outage]
    in_a_run = RUNNING.get(None) is not None  # TRL's own trainer could not save first
    if in_a_run and outages and all(answer.text is None for answer in asked):
        raise TandemError(f"The judge is down ({outages[-1]}). Check its endpoint, and run the same command again.")
    by_question = dict(zip(distinct, asked, strict=True))
    answers = [by_question[question] for question in questions]
    in_brackets = "[[" in prompt_template or "\\boxed" in prompt_template
    scores: list[Score] = []
    for answer in answers:
        score = read_score(answer.text or "", bounds, in_brackets)
        unreadable = f"no clear score in range in {answer.text[-200:]!r}" if answer.text else "an unfinished reply"
        scores.append(Missing(answer.fault or unreadable) if score is None else score)
    failures = sum(answer.text is None for answer in answers)
    unreadables = sum(isinstance(score, Missing) for score in scores) - failures
    return report("judge", scores, kwargs, failures=failures, unreadable=unreadables, retries=endpoint.retried)


def _bounds(option: Sequence[float]) -> tuple[float, float]:
    is_pair = isinstance(option, list | tuple) and [type(bound) in (int, float) for bound in option] == [True, True]
    require(is_pair and option[0] < option[1], "score_range", "the lowest and the highest score, as in [0, 10]", option)
    return option[0], option[1]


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
    columns = {name: values for name, values in keywords.items() if isinstance(values, list)}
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
    """Render a prompt or a completion for the judge. In a chat of several messages, each starts with its role."""
    if isinstance(chat, str):
        return chat
    texts = []
    for message in chat:
        calls = [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls") or ()]
        text = "\n".join([text_of([{**message, "role": "assistant"}]), *calls])
        texts.append(text if len(chat) == 1 else f"{message.get('role', 'assistant')}: {text}")
    return "\n\n".join(texts)
