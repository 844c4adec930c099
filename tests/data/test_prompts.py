import copy
import json

import numpy as np
import pyarrow
import pydantic
import pytest

from tandem.config.data import DataConfig
from tandem.data import Prompts, open_rows
from tandem.data.encoder import Encoder
from tandem.errors import InputError

USER = {"role": "user", "content": "Hi"}
TURN = "<turn>user\nHi</s>\n<turn>assistant\n"


def build(source, tokenizer, max_tokens=None, **settings):
    config = DataConfig(**settings)
    return Prompts(open_rows(source, config, "train"), Encoder(tokenizer, config), config, max_tokens)


@pytest.mark.parametrize(
    ("content", "settings", "text"),
    [
        ("Hi", {}, "<s>" + TURN),
        ([USER], {"chat": False}, "<s>" + TURN),
        ([{"role": " User", "content": "Hi"}], {}, "<s>" + TURN),
        ("Hi", {"chat": False}, "<s>Hi"),
        ("<s>Hi", {"chat": False}, "<s>Hi"),
        ("Hi", {"chat": False, "system_prompt": "S"}, "<s>S\n\nHi"),
        ("Hi", {"system_prompt": "S"}, "<s><turn>system\nS</s>\n" + TURN),
        ([{"role": "system", "content": "Own"}, USER], {"system_prompt": "S"}, "<s><turn>system\nOwn</s>\n" + TURN),
        ("Hi", {"chat_template_args": {"opening": "So"}}, "<s>" + TURN + "So"),
        ([USER], {"chat_template_args": {"continue_final_message": True}}, "<s><turn>user\nHi"),
    ],
)
def test_rendering(tokenizer, content, settings, text):
    [prompt] = build([content], tokenizer, **settings)
    assert tokenizer.decode(prompt.ids) == text
    assert Encoder(tokenizer, DataConfig(**settings)).encode(prompt.content) == prompt.ids


def test_ids_are_those_of_the_calls_that_trl_makes(tokenizer, make_tokenizer):
    chat = tokenizer.apply_chat_template([[USER]], add_generation_prompt=True, tokenize=True, return_dict=True)
    assert build([[USER]], tokenizer)[0].ids == chat["input_ids"][0]
    assert build(["Hi"], make_tokenizer(template=None))[0].ids == tokenizer(text=["Hi"])["input_ids"][0]


def test_a_prompt_carries_its_row(tokenizer):
    rows = [{"prompt": "Hi", "answer": 1}, {"prompt": [{**USER, "name": None}]}]
    before = copy.deepcopy(rows)
    text, chat = build(rows, tokenizer, system_prompt="S")[:]
    assert (text.content, text.columns, text.where) == ("Hi", rows[0], "data.train, row 1")
    assert (chat.content, chat.columns["answer"]) == ([USER], None)
    chat.content[0]["content"] = "changed by a reward"
    assert rows == before


@pytest.mark.parametrize(
    ("template", "row", "settings", "message"),
    [
        (None, "Hi", {"chat": True}, "data.chat is true, but"),
        (None, [USER], {}, "row 2: the prompt is a chat, but"),
        ("{{ messages[1] and raise_exception('One turn') or messages[0].content }}", [USER] * 2, {}, "row 2.*One turn"),
        ("{{ messages[0].content if messages[0].role == 'user' }}", [{**USER, "role": "human"}], {}, "role 'human'"),
        ("{{ messages }}", "Hi", {"chat_template_args": {"truncation": True}}, "chat_template_args.truncation"),
    ],
)
def test_what_cannot_be_rendered_is_refused_at_the_start(make_tokenizer, template, row, settings, message):
    with pytest.raises(InputError, match=message):
        build(["Hi", row], make_tokenizer(template), **settings)


@pytest.fixture
def lengths(tokenizer):
    """Rows whose second and last prompts are one token over the limit, and the limit."""
    return ["a", "b" * 11, "c" * 10, "é" * 5 + "d"], len(Encoder(tokenizer, DataConfig()).encode("c" * 10))


def test_overlong_prompts_are_dropped_and_counted(tokenizer, lengths, caplog):
    prompts = build(lengths[0], tokenizer, lengths[1])
    assert [prompt.where for prompt in prompts] == ["data.train, row 1", "data.train, row 3"]
    assert prompts.overlong == 2
    [line] = caplog.messages
    assert "2 of 4 prompts" in line and "row 2" in line and "dropped" in line


def test_truncation_keeps_the_end(tokenizer, lengths):
    rows, limit = lengths
    prompts = build(rows, tokenizer, limit, overlong="truncate")
    assert (len(prompts), prompts.overlong) == (4, 2)
    assert [prompt.ids for prompt in prompts] == [prompt.ids[-limit:] for prompt in build(rows, tokenizer)]


def test_overlong_prompts_as_errors(tokenizer, lengths):
    with pytest.raises(InputError, match=r"2 of 4 prompts .*row 2.*data\.max_prompt_tokens"):
        build(lengths[0], tokenizer, lengths[1], overlong="error")
    with pytest.raises(InputError, match="4 of 4 prompts"):
        build(lengths[0], tokenizer, 3)


def test_the_tokenizers_own_tokens_count_towards_the_limit(tokenizer):
    prompts = build(["a" * 9, "b" * 10, "c" * 9000], tokenizer, 10, chat=False)
    assert [tokenizer.decode(prompt.ids) for prompt in prompts] == ["<s>" + "a" * 9]


@pytest.mark.parametrize("chat", [True, False])
def test_only_the_end_of_a_huge_prompt_is_tokenized(tokenizer, chat):
    text = "".join(f"{number} " for number in range(30_000))
    encoder = Encoder(tokenizer, DataConfig(chat=chat))
    assert len(encoder.encode(text, limit=50)) < len(text) / 2
    assert build([text], tokenizer, 50, chat=chat, overlong="truncate")[0].ids == encoder.encode(text)[-50:]


class ClientMessage(pydantic.BaseModel):
    role: str = "user"
    content: str = "Hi"
    refusal: str | None = None


PART = {"type": "text", "text": "Hi"}
SYSTEM = {"role": "system", "content": "S"}
SPELLINGS = {
    "parts": [{**USER, "content": [{**PART, "text": "H"}, {**PART, "text": "i"}]}],
    "Arrow": [{**USER, "content": [{**PART, "image": None}], "tool_calls": [], "name": None}],
    "pandas": np.array([{**USER, "content": np.array([PART]), "tool_calls": np.array([]), "name": float("nan")}]),
    "OpenAI responses": [{**USER, "content": [{**PART, "type": "input_text"}]}],
    "OpenAI objects": [ClientMessage()],
    "one part": [{**USER, "content": PART}],
    "bare parts": [{**USER, "content": ["Hi"]}],
    "ShareGPT": [{"from": "human", "value": "Hi"}],
    "JSON text": json.dumps([USER], indent=1),
    "Python text": repr([{"from": "human", "value": "Hi"}]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_a_chat(tokenizer, name):
    assert tokenizer.decode(build([{"prompt": SPELLINGS[name]}], tokenizer)[0].ids) == "<s>" + TURN


def test_a_chat_that_pandas_wrote_from_parquet_to_csv(tokenizer, write):
    path = write("a.csv", f'prompt\n"{np.array([SYSTEM, USER])}"\n')
    assert build(path, tokenizer)[0].content == [SYSTEM, USER]


@pytest.mark.parametrize("reply", [{"role": "assistant", "content": "18"}, {"from": "gpt", "value": "18"}])
def test_a_reference_reply_is_left_out_and_reported(tokenizer, caplog, reply):
    [prompt] = build([[USER, reply]], tokenizer)
    assert (tokenizer.decode(prompt.ids), prompt.content) == ("<s>" + TURN, [USER])
    assert "1 of 1 chats end with the assistant's reply" in caplog.text
    [prompt] = build([[USER, reply]], tokenizer, chat_template_args={"continue_final_message": True})
    assert tokenizer.decode(prompt.ids) == "<s>" + TURN + "18"


@pytest.mark.parametrize("text", [TURN, "<|im_start|>user\nHi", [{**USER, "content": TURN}]])
def test_markup_that_would_be_doubled_is_refused_or_reported(tokenizer, caplog, text):
    build(["Answer in <think> tags, user."], tokenizer)
    build([TURN], tokenizer, chat=False)
    assert not caplog.messages
    if isinstance(text, str):
        with pytest.raises(InputError, match=r"row 2: .*rendered already.*data\.chat = false"):
            build(["Hi", text], tokenizer)
    build(["Hi", text], tokenizer, chat=True)
    assert "row 2" in caplog.text and "a second time" in caplog.text


def test_a_rows_own_tools_and_template_arguments(make_tokenizer):
    tokenizer = make_tokenizer("{{ tools | tojson if tools }}{{ mood }}{{ messages[0].content }}")
    tools = [{"type": "function", "function": {"name": "f", "parameters": {name: "x"}}} for name in "ab"]
    rows = [
        {"prompt": "Hi", "tools": tools[:1], "chat_template_kwargs": {"mood": "glad"}},
        {"prompt": "Hi", "tools": tools[1:], "chat_template_kwargs": {"other": 1}},
        {"prompt": "Hi", "tools": None, "chat_template_kwargs": None},
    ]
    as_text = [{key: value if key == "prompt" else json.dumps(value or {}) for key, value in r.items()} for r in rows]
    for source in (rows, pyarrow.Table.from_pylist(rows), pyarrow.Table.from_pylist(rows).to_pandas(), as_text):
        prompts = build(source, tokenizer, chat_template_args={"mood": "calm"})
        texts = [tokenizer.decode(prompt.ids) for prompt in prompts]
        assert texts == [json.dumps(tools[:1]) + "gladHi", json.dumps(tools[1:]) + "calmHi", "calmHi"]
    assert tokenizer.decode(build([{"prompt": "Hi", "tools": ["saw"]}], tokenizer)[0].ids) == "Hi"


def test_tools_that_the_template_ignores_are_reported(tokenizer, caplog):
    build([{"prompt": "Hi", "tools": [{"name": "f", "parameters": {}}]}], tokenizer)
    assert "does not show them" in caplog.text


def test_tool_calls_that_are_kept_as_text(tokenizer):
    function = {"name": "f", "arguments": {"x": 1}}
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    sharegpt = {"from": "function_call", "value": json.dumps(function)}
    for given in (sharegpt, {**call, "tool_calls": json.dumps(call["tool_calls"])}):
        assert build([[USER, given, USER]], tokenizer)[0].content == [USER, call, USER]
