"""Tools of a real MCP server."""

import itertools
import json
import sys
from pathlib import Path

import pytest

from tandem import InputError, TandemError
from tandem.rollout.agents import mcp_tools
from tests.agents.scripts import call, results_of

SERVER = f"mcp:{sys.executable} {Path(__file__).with_name('mcp_server.py')}"


def crash(unless, freezes=False):
    return call("crash", json.dumps({"unless": str(unless), "freezes": freezes}))


def test_the_model_reads_each_kind_of_result_and_the_server_gets_only_named_variables(stage, monkeypatch, caplog):
    monkeypatch.setenv("NAMED", "yes")
    monkeypatch.setenv("NOT_NAMED", "secret")
    script = [call("divide", '{"a": 12, "b": 4}'), call("divide", '{"a": 1, "b": 0}'), call("fetch", "{}"), "3"]
    sample, _ = stage.run(script, tools=[SERVER], rollout__mcp_env=["NAMED"], rollout__max_new_tokens=800)
    quotient, error, parts = results_of(sample)
    assert quotient == "3" and "error" in error and "Divides two numbers." in stage.tokenizer.decode(sample.prompt.ids)
    assert parts == 'the file\n[b](repo://b.md)\n[image]\n{"variables": ["yes", null]}'
    assert caplog.text.count("binary part") == 1


@pytest.mark.slow
@pytest.mark.parametrize("freezes", [False, True])
def test_a_dead_server_leaves_no_trace_in_the_samples(stage, tmp_path, monkeypatch, freezes):
    monkeypatch.setattr(mcp_tools, "ANSWER_SECONDS", 1)
    samples = stage.run([crash(tmp_path / "crashed", freezes), "Done."], tools=[SERVER], rollout__tool_timeout=3)
    assert [(results_of(sample), sample.failure, sample.skipped) for sample in samples] == [(["alive"], None, None)] * 2


@pytest.mark.slow
def test_only_the_episode_whose_call_always_ends_the_server_fails(stage, tmp_path):
    def script(context, turn):
        return "Done." if turn > 1 else crash(tmp_path / "no/such/folder" if "Break it." in context else tmp_path)

    rows = [{"prompt": "Break it."}, {"prompt": "Be good."}]
    samples = stage.run(script, tools=[SERVER], rows=rows, rollout__prompts_per_step=2, data__shuffle=False)
    assert [bool(sample.failure) for sample in samples] == [True, True, False, False]
    assert [sample.skipped for sample in samples] == [None] * 4
    assert list(itertools.chain(*map(results_of, samples))) == ["alive"] * 2


@pytest.mark.slow
def test_a_server_that_stays_down_stops_the_run(stage, tmp_path, monkeypatch):
    monkeypatch.setenv("BROKEN_BY", str(tmp_path / "crashed"))
    with pytest.raises(TandemError, match=r"(?s)tools.0: the MCP server did not start again.*cannot start"):
        stage.run([crash(tmp_path / "crashed")], tools=[SERVER], rollout__mcp_env=["BROKEN_BY"])


def test_a_server_that_does_not_start_is_named_without_its_arguments(stage, tmp_path):
    (tmp_path / "server.py").write_text("import sys; sys.exit(f'unknown: {sys.argv[1:]}')")
    with pytest.raises(InputError, match=r"(?s)rollout.tools.0: the MCP server did not start.*unknown") as caught:
        stage.run(["a"], tools=[f"mcp:{sys.executable} {tmp_path}/server.py --key sk-ONE --token=sk-TWO"])
    assert "sk-" not in str(caught.value)


@pytest.mark.parametrize(
    ("result", "texts", "is_among"),
    [
        (42, ["done"], False),
        (42, ["42"], True),
        ("42", ["42"], True),
        ([1, "a"], ["1", "a"], True),
        ([1], ["a"], False),
    ],
)
def test_a_wrapped_result_is_left_out_only_if_the_text_has_it(result, texts, is_among):
    assert mcp_tools._is_among({"result": result}, texts) == is_among
