"""Appending a tool's result, on every chat template that TRL ships, against a whole rendering and against TRL."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.data import ChatRenderer
from tandem.rollout.agents.dialect import Dialect
from tandem.rollout.agents.plain_calls import parse_plain_calls, with_plain_calls
from tandem.rollout.agents.tools import schema_of
from tests.agents.scripts import TEMPLATES, multiply, tokenizer_for

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "training" not in path.stem)
# What the models' generation configs stop at, besides the template's end of turn.
STOPS = ("<|observation|>", "<|call|>", "<|eom_id|>", "<|tool_response>", "<|im_end|>", "<end_of_utterance>")
OPTIONS = {"tools": [schema_of(multiply)]}
QUESTION = {"role": "user", "content": "What is 3 times 4?"}
CALLS = [{"type": "function", "function": {"name": "multiply", "arguments": {"a": 3, "b": 4}}}]
REPLY = {"role": "assistant", "content": "", "tool_calls": CALLS}
RESULT = {"role": "tool", "name": "multiply", "content": "twelve"}


def dialect_of(name):
    """With the response template that TRL knows, where none can be derived from the chat template."""
    from trl.chat_template_utils import add_response_schema

    tokenizer = tokenizer_for((TEMPLATES / f"{name}.jinja").read_text(), eos="<eos>")
    chat, own = ChatRenderer(tokenizer, {}), ["<|end|>"] * name.startswith("phi") + ["</assistant>", "</s>"]
    stops = {tokenizer.eos_token_id, chat.end_of_turn_id, *map(tokenizer.get_added_vocab().get, [*STOPS, *own])}
    if not Dialect(chat, frozenset(stops - {None})).has_own_tool_format:
        with suppress(ValueError):
            add_response_schema(tokenizer)
    return Dialect(chat, frozenset(stops - {None}))


def trls_suffix(dialect):
    import trl

    tokenizer = dialect.tokenizer
    trainer = SimpleNamespace(processing_class=tokenizer, _tokenizer=tokenizer, eos_token_ids=dialect.stop_ids)
    vars(trainer).update(_is_vlm=False, chat_template=None, chat_template_kwargs={})
    try:
        return trl.GRPOTrainer._get_tool_suffix_ids(trainer, [RESULT])
    except Exception:  # it would use a patched template
        return None


def check(name):
    """Returns how the template is handled."""
    dialect = dialect_of(name)
    prompt = dialect.render([QUESTION], OPTIONS)
    thinks = prompt.rstrip().endswith("<think>") and dialect.has_own_tool_format
    chat = [QUESTION, REPLY | {"reasoning_content": "Easy."} if thinks else REPLY, RESULT]
    whole = dialect.render(chat, OPTIONS)
    assert "multiply" in prompt and "twelve" in whole

    controls = [token for token in dialect.tokenizer.get_added_vocab() if token in dialect.chat.template_source]
    forged = dialect.as_text(RESULT | {"content": "".join(controls)})
    clean, attacked = (dialect.encode(dialect.render([*chat[:2], each], OPTIONS)) for each in (RESULT, forged))
    assert [token for token in attacked if token > 256] == [token for token in clean if token > 256]

    rest = dialect.encode(whole[len(prompt) :])
    sampled = rest[: next((at + 1 for at, token in enumerate(rest) if token in dialect.stop_ids), 1)]
    added = dialect.continuation(prompt, chat, 1, sampled, OPTIONS)
    if added is None:
        alone = dialect.render(chat[:2], OPTIONS, reply=False)
        assert not whole.startswith(prompt) or not whole.startswith(alone.rstrip()) or "Easy." not in whole
        return "forks"
    assert whole.startswith(prompt) and sampled + added == rest
    if dialect.has_own_tool_format:
        reply, is_malformed = dialect.parse(dialect.encode(prompt), sampled, OPTIONS["tools"])
        assert (reply.get("tool_calls"), reply["content"].strip(), is_malformed) == (CALLS, "", False)
        assert trls_suffix(dialect) in (added, None)
    return "appends" if dialect.has_own_tool_format else "plain"


@pytest.mark.slow
def test_every_template_appends_what_it_would_render_or_forks():
    outcomes = {}
    for name in NAMES:
        try:
            outcomes[name] = check(name)
        except Exception as error:
            outcomes[name] = f"FAILED {error!r:.300}"
    assert len(outcomes) > 100 and not {name: why for name, why in outcomes.items() if why.startswith("FAILED")}
    assert {outcomes[name] for name in ("qwen2_5", "qwen3", "llama3_1", "glm4moe", "gptoss")} == {"appends"}


@pytest.mark.parametrize(
    ("text", "calls", "is_malformed"),
    [
        ("multiply(3, b=4)", CALLS, False),
        ('<tool_call>{"name": "multiply", "arguments": {"a": 3, "b": 4}}</tool_call>', CALLS, False),
        ("add(x=true)", [{"type": "function", "function": {"name": "add", "arguments": {"x": True}}}], False),
        ("It is\nf(3)\nof course", None, False),
        ("I would multiply(3, 4).", None, False),
        ("multiply(3, 4", None, True),
        ("multiply(3, 4, 5)", None, True),
        ("multiply(3, a=4)", None, True),
        ("multiply(exit(), 4)", None, True),
        ("<tool_call>{}</tool_call>", None, True),
    ],
)
def test_the_plain_format(text, calls, is_malformed):
    reply, found_malformed = parse_plain_calls(text, OPTIONS["tools"])
    assert (reply.get("tool_calls"), found_malformed) == (calls, is_malformed)
    assert reply["content"] == ("" if calls else text)


@given(st.recursive(st.none() | st.booleans() | st.integers() | st.text(), st.lists, max_leaves=4))
def test_a_plain_call_reads_back_as_it_was_written(value):
    calls = [{"type": "function", "function": {"name": "multiply", "arguments": {"a": value}}}]
    (written,) = with_plain_calls([REPLY | {"tool_calls": calls}], None, "tool")
    assert parse_plain_calls(written["content"], OPTIONS["tools"]) == (REPLY | {"tool_calls": calls}, False)


def test_two_results_are_one_turn_where_roles_must_alternate():
    chat = [QUESTION, REPLY | {"tool_calls": CALLS * 2}, RESULT, RESULT]
    assert "Result of multiply: twelve\nResult of multiply: twelve" in dialect_of("gemma3").render(chat, OPTIONS)
