"""The agents of the how-tos, on the real frameworks and a real library of games."""

import re
from pathlib import Path

import pytest

from tandem import TandemError
from tests.agents.scripts import call

pytestmark = pytest.mark.slow

HOW_TO = Path(__file__).parents[2] / "docs" / "how-to"
ROWS = [{"prompt": "What is 37 times 41?", "answer": "1517"}]
OFF = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}


@pytest.fixture
def file_of(tmp_path, monkeypatch):
    for name, value in OFF.items():
        monkeypatch.setenv(name, value)

    def write(page, title, old="", new=""):
        (code,) = re.findall(rf'(?s)```python title="{title}"\n(.*?)```', (HOW_TO / page).read_text())
        assert old in code
        (tmp_path / title).write_text(code.replace(old, new))
        return tmp_path / title

    return write


def calculates(context, _):
    if "1517" not in context:
        return call("multiply", '{"a": 37, "b": 41}')
    return call("final_answer", '{"answer": "1517"}') if "final_answer" in context else "It is 1517."


def play(stage, file):
    return stage.run(calculates, rewards=[], rows=ROWS, rollout__agent=f"{file}:play")


@pytest.mark.parametrize("name", ["agents_sdk", "pydantic_ai", "langchain", "smolagents"])
def test_a_framework_calls_its_tool_and_is_rewarded(stage, file_of, name):
    sample, _ = play(stage, file_of("agent-frameworks.md", f"with_{name}.py"))
    assert (sample.reward, len(sample.turns), len(sample.rows)) == (1, 2, 1 + (name == "smolagents"))


@pytest.mark.parametrize(
    ("name", "old", "new", "advice"),
    [
        ("agents_sdk", "OpenAIChatCompletionsModel", "OpenAIResponsesModel", "use OpenAIChatCompletionsModel"),
        ("agents_sdk", "tools=[multiply]", "output_type=int", "remove output_type"),
        ("pydantic_ai", "tools=[multiply]", "output_type=__import__('pydantic_ai').NativeOutput(int)", "remove Pr"),
        ("langchain", "[multiply]", "[], response_format={'title': 'A', 'type': 'object'}", "remove response_format"),
        ("smolagents", ', tool_choice="auto"', "", 'pass tool_choice="auto"'),
    ],
)
def test_what_cannot_be_served_names_the_setting(stage, file_of, name, old, new, advice):
    with pytest.raises(TandemError, match=advice):
        play(stage, file_of("agent-frameworks.md", f"with_{name}.py", old, new))


def test_pydantic_ai_gets_a_typed_result(stage, file_of):
    file = file_of("agent-frameworks.md", "with_pydantic_ai.py", "tools=[multiply]", "output_type=list[str]")
    script = [call("final_result", '{"response": ["1517"]}')]
    assert stage.run(script, rewards=[], rows=ROWS, rollout__agent=f"{file}:play")[0].reward == 1


def test_a_player_who_bisects_wins_the_text_game(stage_for, file_of):
    def bisects(context, _):
        low, high = 1, 20
        for hint in re.findall(r"number is (higher|lower)", context):
            middle = (low + high) // 2
            low, high = (middle + 1, high) if hint == "higher" else (low, middle - 1)
        return f"[{(low + high) // 2}]"

    settings = {"rollout__environment": f"{file_of('text-games.md', 'game.py')}:Game", "rollout__prompts_per_step": 4}
    stage = stage_for("plain")
    samples = stage.run(bisects, rewards=[], rows=[], rollout__group_size=4, rollout__max_new_tokens=600, **settings)
    assert {sample.reward for sample in samples} == {1} and len({sample.text for sample in samples}) > 1
    assert all(len({sample.text for sample in group.samples}) == 1 for group in stage.groups)
