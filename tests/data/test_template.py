import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.config.data import DataConfig
from tandem.data import open_rows
from tandem.errors import InputError

ROW = {" Q ": "2+{answer}", "answer": 4, "options": ["é"], "note": "", "hint": None}


def fill(template):
    rows = open_rows([ROW], DataConfig(prompt_template=template), "train")
    return next(rows.prompts()).content


@pytest.mark.parametrize(
    "literal",
    [r"\boxed{}", r"\boxed{answer}", r"\frac{a}{b}", "x^{n}", "{1, 2}", '{"a": {"b": 1}}', "{", "}", r"\n"],
)
def test_latex_and_json_need_no_escaping(literal):
    assert fill(f"{{q}} {literal}") == "2+{answer} " + literal


def test_values_become_text():
    assert fill(r"\n{answer} {options}{note} \frac{{{answer}}}{{2}}") == r'\n4 ["é"] \frac{4}{2}'


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["{answer}", "{{answer}}", "{{{answer}}}", r"\boxed{{}}", '{{"a": {{}}}}', " \n"])))
def test_templates_written_for_str_format_mean_the_same(parts):
    template = "{answer}" + "".join(parts)
    assert fill(template) == template.format(answer=4)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{answr}", "no column 'answr'. Columns found: ' Q ', 'answer'.*Did you mean 'answer'"),
        ("{q} {answer:.2f}", "no column 'answer:.2f'"),
        ("{{q}}", "names no column"),
        ("{q} {hint}", "row 1: data.prompt_template needs 'hint'"),
        ("Solve: {note}", "row 1: .* all empty"),
    ],
)
def test_mistakes(template, message):
    with pytest.raises(InputError, match=message):
        fill(template)


@pytest.mark.parametrize("damaged", ["\boxed{answer}", "\text{answer}", "\textbf{answer}", "\frac{answer}{2}"])
def test_latex_without_its_backslash_does_not_give_the_answer_away(damaged):
    with pytest.raises(InputError, match=r"prompt_template.*lost its backslash.*single quotes"):
        fill("{q} " + damaged)


def test_the_gold_answer_in_the_prompt_is_reported(caplog):
    fill(r"{q} \boxed{answer}")
    assert not caplog.messages
    fill("{q} Reply as <answer>{answer}</answer>")
    assert "gold answer" in caplog.text


def test_a_dotted_name_reaches_into_a_column():
    rows = open_rows([{"info": {"question": "Why?"}}], DataConfig(prompt_template="Q: {info.question}"), "train")
    assert next(rows.prompts()).content == "Q: Why?"


def test_a_chat_that_becomes_json_is_reported(caplog):
    open_rows([{"q": [{"role": "user", "content": "Why?"}]}], DataConfig(prompt_template="Q: {q}"), "train")
    assert "as JSON" in caplog.text
