"""Appending a tool's result, on every chat template that TRL ships, against a whole rendering and against TRL."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem import InputError
from tandem.data import ChatRenderer
from tandem.rollout.agents.chat_format import ChatFormat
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


def format_of(name, as_in_trl=False):
    """With `as_in_trl`, the tokenizer has the response template that TRL gives it, if any."""
    from trl.chat_template_utils import add_response_schema

    tokenizer = tokenizer_for((TEMPLATES / f"{name}.jinja").read_text(), eos="<eos>")
    chat, own = ChatRenderer(tokenizer, {}), ["<|end|>"] * name.startswith("phi") + ["</assistant>", "</s>"]
    stops = {tokenizer.eos_token_id, chat.end_of_turn_id, *map(tokenizer.get_added_vocab().get, [*STOPS, *own])}
    if as_in_trl:
        with suppress(ValueError):
            add_response_schema(tokenizer)
    return ChatFormat(chat, frozenset(stops - {None}))


def trls_suffix(chat_format):
    import trl

    tokenizer = chat_format.tokenizer
    trainer = SimpleNamespace(processing_class=tokenizer, _tokenizer=tokenizer, eos_token_ids=chat_format.stop_ids)
    vars(trainer).update(_is_vlm=False, chat_template=None, chat_template_kwargs={})
    try:
        return trl.GRPOTrainer._get_tool_suffix_ids(trainer, [RESULT])
    except Exception:  # it would use a patched template
        return None


def check(name):
    """Returns how the template is handled."""
    chat_format = format_of(name)
    prompt = chat_format.render([QUESTION], OPTIONS)
    thinks = prompt.rstrip().endswith("<think>") and chat_format.has_own_tool_format
    chat = [QUESTION, REPLY | {"reasoning_content": "Easy."} if thinks else REPLY, RESULT]
    whole = chat_format.render(chat, OPTIONS)
    assert "multiply" in prompt and "twelve" in whole

    controls = [token for token in chat_format.tokenizer.get_added_vocab() if token in chat_format.chat.template_source]
    forged = chat_format.as_text(RESULT | {"content": "".join(controls)})
    clean, attacked = (chat_format.encode(chat_format.render([*chat[:2], each], OPTIONS)) for each in (RESULT, forged))
    assert [token for token in attacked if token > 256] == [token for token in clean if token > 256]

    rest = chat_format.encode(whole[len(prompt) :])
    sampled = rest[: next((at + 1 for at, token in enumerate(rest) if token in chat_format.stop_ids), 1)]
    added = chat_format.continuation(chat, 1, sampled, OPTIONS)
    if added is None:
        alone = chat_format.render(chat[:2], OPTIONS, reply=False)
        assert not whole.startswith(prompt) or not whole.startswith(alone.rstrip()) or "Easy." not in whole
        return "forks"
    assert whole.startswith(prompt) and sampled + added == rest
    if chat_format.has_own_tool_format:
        message = chat_format.parse(chat_format.encode(prompt), sampled, OPTIONS["tools"]).message
        assert (message.get("tool_calls"), message["content"].strip()) == (CALLS, "")
        assert trls_suffix(chat_format) in (added, None)
    return "appends" if chat_format.has_own_tool_format else "plain"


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


@pytest.mark.slow
def test_calls_are_parsed_for_every_template_for_which_trl_parses_them():
    templates = {name: getattr(format_of(name, True).tokenizer, "response_template", None) for name in NAMES}
    names = [name for name, template in templates.items() if template and "tool_calls" in template["fields"]]
    assert len(names) > 60
    assert not [name for name in [*names, "mistral_large_4"] if not format_of(name).has_own_tool_format]


@pytest.mark.parametrize("as_in_trl", [False, True])
@pytest.mark.parametrize(
    "name",
    ["qwen2_5", "qwen3_coder", "glm4moe", "gemma4", "lfm2_2_5_v4", "deepseekv3", "deepseekv3_v5", "mistral_large_4"],
)
def test_two_calls_read_back_with_the_white_space_in_their_arguments(name, as_in_trl):
    chat_format = format_of(name, as_in_trl)
    calls = [*CALLS, {"type": "function", "function": {"name": "write", "arguments": {"text": "  if a:\n    b()\n"}}}]
    prompt = chat_format.render([QUESTION], OPTIONS)
    whole = chat_format.render([QUESTION, REPLY | {"tool_calls": calls}], OPTIONS, reply=False)
    start = prompt.removesuffix("<think>\n")
    assert whole.startswith(start)
    reply = chat_format.parse(chat_format.encode(start), chat_format.encode(whole[len(start) :]), OPTIONS["tools"])
    assert reply.message["tool_calls"] == calls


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
    assert "Result of multiply: twelve\nResult of multiply: twelve" in format_of("gemma3").render(chat, OPTIONS)


ODD_SCHEMAS = [
    {"name": "bare"},
    {"name": "empty", "description": None, "parameters": {"type": "object"}},
    {
        "name": "odd",
        "parameters": {
            "type": "object",
            "properties": {
                "anything": True,
                "from": {"type": ["string", "null"]},
                "dry-run": {"enum": ["always", "never"]},
                "list": {"type": "array"},
                "place": {"$ref": "#/$defs/Place"},
                "either": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
            },
            "$defs": {"Place": {"type": "object", "properties": {"city": {"type": "string"}}}},
        },
    },
]


@pytest.mark.parametrize("name", ["smollm2", pytest.param(None, marks=pytest.mark.slow)])
def test_any_valid_schema_reaches_the_model(name):
    lost = {}
    for each in [name] if name else NAMES:
        try:
            text = format_of(each).render([QUESTION], {"tools": list(map(schema_of, ODD_SCHEMAS))})
            lost[each] = [
                word for word in ("bare", "empty", "anything", "dry-run", "never", "city") if word not in text
            ]
        except InputError as error:
            lost[each] = [str(error)[:100]]
    assert not {each: words for each, words in lost.items() if words}


def test_a_plain_call_may_have_names_that_python_lacks():
    reply, _ = parse_plain_calls('odd(from="a, b=(c=1)", dry-run="never")', ODD_SCHEMAS)
    assert reply["tool_calls"][0]["function"]["arguments"] == {"from": "a, b=(c=1)", "dry-run": "never"}
