"""Every chat template that TRL ships shows the model what the user wrote."""

import datetime
import importlib.util
import json
import re
from contextlib import suppress
from pathlib import Path

import pytest

from tandem.data import ChatRenderer
from tandem.errors import InputError

TEMPLATES = sorted(Path(importlib.util.find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
QUESTION = "How many legs have 3 ants?"
PRINTED_LIST = re.compile(r"""["']text["']:""")
STARTED = datetime.datetime(2031, 2, 3, 4, 5)
USER = {"role": "user", "content": QUESTION}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture(scope="module")
def tokenizer(make_tokenizer):
    tokenizer = make_tokenizer()
    ends = ["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|return|>", "<|end|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": ends})
    return tokenizer


def check_template(tokenizer, template):
    from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

    chat = ChatRenderer(tokenizer, {"chat_template": template})
    given = [USER]
    in_parts = [{**USER, "content": parts(QUESTION)}]
    right = []
    for messages in (given, in_parts):
        with suppress(Exception):
            text = tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=True, tokenize=False
            )
            right += [text] * (QUESTION in text and not PRINTED_LIST.search(text))
    assert chat.text(given) == right[0]
    assert chat.text(in_parts) == right[-1]

    for role in ("system", "developer"):
        text = chat.text([{"role": role, "content": parts("Be brief.")}, {**USER, "content": parts("Ants.", "Legs?")}])
        assert text.index("Be brief.") < text.index("Ants.") < text.index("Legs?")
        assert not PRINTED_LIST.search(text)
    text = chat.text([USER, {"role": "assistant", "content": parts("Twelve")}, {**USER, "content": "Sure?"}])
    assert text.index(QUESTION) < text.index("Twelve") < text.index("Sure?")
    assert not PRINTED_LIST.search(text)

    if QUESTION in tokenizer.apply_chat_template(given, chat_template=template, tokenize=False):
        assert chat.end_of_turn_id == get_chat_template_end_of_turn_token_id(tokenizer, template)
    assert chat.markup.search(chat.text(given)) and not chat.markup.search(QUESTION + " Use <think></think>.")


@pytest.mark.slow
def test_trls_templates(tokenizer):
    assert len(TEMPLATES) > 100
    failures = {}
    for path in TEMPLATES:
        try:
            check_template(tokenizer, path.read_text(encoding="utf-8"))
        except Exception as error:
            failures[path.stem] = repr(error)[:200]
    assert failures == {}


def renderer(tokenizer, name):
    [path] = (path for path in TEMPLATES if path.stem == name)
    return ChatRenderer(tokenizer, {"chat_template": path.read_text(encoding="utf-8")}, STARTED)


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "03 Feb 2031"), ("gptoss", "2031-02-03")])
def test_a_template_that_reads_the_clock_gets_the_start(tokenizer, name, date):
    assert date in renderer(tokenizer, name).text([USER])


def test_the_fixed_clock_formats_as_strftime_does(tokenizer):
    form = "%A %-d %B %Y, %H:%M, 5%%d"
    chat = ChatRenderer(
        tokenizer, {"chat_template": f"\n{{{{ strftime_now('{form}') + messages[0].content }}}}"}, STARTED
    )
    assert chat.text([USER]) == "\n" + STARTED.strftime(form) + QUESTION


def test_without_a_system_role_its_text_opens_the_users_turn(tokenizer):
    chat = renderer(tokenizer, "gemma")
    merged = chat.text([{**USER, "content": "Be brief.\n\n" + QUESTION}])
    assert chat.text([{"role": "system", "content": "Be brief."}, USER]) == merged


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "gptoss"])
def test_tool_calls_as_openai_clients_write_them(tokenizer, name):
    def history(arguments):
        call = {"id": "a", "type": "function", "function": {"name": "count", "arguments": arguments}}
        return [USER, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "18"}]

    chat = renderer(tokenizer, name)
    arguments = {"animal": "emmet"}
    assert chat.text(history(json.dumps(arguments))) == chat.text(history(arguments))
    assert "emmet" in chat.text(history(arguments))


def test_a_message_that_the_template_drops_is_refused(tokenizer):
    chat = ChatRenderer(tokenizer, {"chat_template": "{{ messages[-1].content }}"})
    with pytest.raises(InputError, match="ignores a message with the role 'user'"):
        chat.text([USER, USER])


def test_a_chat_with_bad_options_does_not_spoil_the_next(tokenizer):
    chat = ChatRenderer(tokenizer, {})
    with pytest.raises(InputError, match="truncation is set by Tandem"):
        chat.text([USER, USER], {"truncation": True})
    assert chat.text([USER, USER]).count(QUESTION) == 2
