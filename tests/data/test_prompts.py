import copy

import pytest

from tandem.config.schema import DataConfig
from tandem.data import Prompts, open_rows, render_prompt
from tandem.data.encoder import Encoder
from tandem.errors import InputError

USER = {"role": "user", "content": "Hi"}
TURN = "<turn>user\nHi</s>\n<turn>assistant\n"


def build(source, tokenizer, max_tokens=None, **settings):
    config = DataConfig(**settings)
    return Prompts(open_rows(source, config, "train"), tokenizer, config, max_tokens)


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
    assert render_prompt(content, tokenizer, DataConfig(**settings)) == prompt.ids


def test_ids_are_those_of_the_calls_that_trl_makes(tokenizer, make_tokenizer):
    chat = tokenizer.apply_chat_template([[USER]], add_generation_prompt=True, tokenize=True, return_dict=True)
    assert build([[USER]], tokenizer)[0].ids == chat["input_ids"][0]
    assert build(["Hi"], make_tokenizer(template=None))[0].ids == tokenizer(text=["Hi"])["input_ids"][0]


def test_a_prompt_carries_its_row(tokenizer):
    rows = [{"prompt": "Hi", "answer": 1}, {"prompt": [{**USER, "name": None}]}]
    before = copy.deepcopy(rows)
    text, chat = build(rows, tokenizer, system_prompt="S")[:]
    assert (text.content, text.columns, text.source) == ("Hi", rows[0], "data.train, row 1")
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
    return ["a", "b" * 11, "c" * 10, "é" * 5 + "d"], len(render_prompt("c" * 10, tokenizer, DataConfig()))


def test_overlong_prompts_are_dropped_and_counted(tokenizer, lengths, caplog):
    prompts = build(lengths[0], tokenizer, lengths[1])
    assert [prompt.source for prompt in prompts] == ["data.train, row 1", "data.train, row 3"]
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
    with pytest.raises(InputError, match="no room for a prompt"):
        build(lengths[0], tokenizer, 0, overlong="truncate")


def test_only_rows_near_the_limit_are_tokenized_at_the_start(tokenizer, monkeypatch):
    seen, encode_all = [], Encoder.encode_all
    monkeypatch.setattr(Encoder, "encode_all", lambda self, batch: seen.extend(batch) or encode_all(self, batch))
    build(["short", [USER], "long" * 50] * 2, tokenizer, 100)
    assert seen == ["long" * 50] * 2
