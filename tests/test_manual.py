"""Follows each how-to as a reader would, on a tiny model, and checks the links and the table of what callbacks get."""

import re
import runpy
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import tandem
from tandem.cli import main
from tests import preloaded
from tests.images.families import smolvlm
from tests.launch.processes import free_port
from tests.rewards.test_judge import judging
from tests.support import read_lines, save_tiny_model, train

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"\d+")
MODEL = re.compile(r"HuggingFaceTB/SmolLM2-135M-Instruct|Qwen/Qwen2.5-7B-Instruct|HuggingFaceTB/SmolVLM-256M-Instruct")

# What a reader has at the end of each page: a metric of its run, or a file.
RESULTS = {
    "own-task": "eval/rewards/names_capital/mean",
    "agent": "rewards/play/mean",
    "judge": "rewards/judge/mean",
    "mixed-data": "eval/lists/reward",
    "sft-then-grpo": "eval/reward",
    "curriculum": "eval/rewards/correct/mean",
    "images": "rewards/names_colour/mean",
    "code": "eval/rewards/python_tests/mean",
    "agent-frameworks": "rewards/play/mean",
    "text-games": "rewards/Game/mean",
    "one-gpu": Path("run/adapter/adapter_model.safetensors"),
    "several-machines": "servers",
    "export": Path("my-model/model.safetensors"),
    "go-back": Path("fixed/model/model.safetensors"),
    "not-learning": Path("config.toml"),
}


@pytest.fixture
def judge_address():
    with judging(lambda question: (200, f"Score: {len(question) % 10}", {})) as server:
        yield f"127.0.0.1:{server.server_port}"


def run_line(line, monkeypatch):
    program, *words = shlex.split(line, comments=True)
    if program == "cd":
        monkeypatch.chdir(*words)
    elif program == "python":
        runpy.run_path(*words)
    else:
        assert (program, main(words)) == ("tandem", 0)


def run_side_by_side(lines):
    with ExitStack() as stack:
        commands = [[sys.executable, "-m", *shlex.split(line, comments=True)] for line in lines]
        nodes = [stack.enter_context(preloaded.start(command, Path("nodes.log").absolute())) for command in commands]
        for node in nodes:
            node.join(300)
            assert node.exitcode == 0, Path("nodes.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted((ROOT / "docs" / "how-to").glob("*.md")), ids=lambda page: page.stem)
def test_a_how_to(page, tmp_path, monkeypatch, judge_address, capsys):
    model = str((smolvlm if page.stem == "images" else save_tiny_model)(tmp_path / "tiny"))
    monkeypatch.chdir(tmp_path)
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            text = text.replace("localhost:8000", judge_address).replace("node0:29400", f"127.0.0.1:{free_port()}")
            Path(title).write_text(MODEL.sub(model, text))
        elif "--cluster.node_rank" in text:
            run_side_by_side(text.splitlines())
        elif language == "text":
            assert NUMBER.sub("N", text) in NUMBER.sub("N", capsys.readouterr().out)  # another model, other figures
        elif language == "sh":
            for line in text.splitlines():
                run_line(line, monkeypatch)
                for starter in Path().glob("my-task/config.toml"):
                    starter.write_text(MODEL.sub(model, starter.read_text()))
    expected = RESULTS[page.stem]
    if isinstance(expected, Path):
        assert expected.is_file()
    else:
        assert any(line.get(expected) is not None for line in read_lines(Path("run/metrics.jsonl")))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_link_leads_to_a_page_and_a_heading():
    broken = []
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_a_callback_gets_each_field_that_the_manual_lists(project):
    received = {}

    class Keep(tandem.Callback):
        def on_step(self, state, metrics, groups):
            group = groups[0]
            sample = group.samples[0]
            received.update(state=state, group=group, prompt=group.prompt, sample=sample, turn=sample.turns[0])

    train(project, run__steps=1, python={"callbacks": [Keep()]})
    table = (ROOT / "docs/monitoring.md").read_text().split("| Object | Field |")[1].split("\n\n")[0]
    listed = {}
    for row in table.splitlines()[2:]:
        name, fields = (re.findall(r"\w+", cell) for cell in row.split("|")[1:3])
        listed.setdefault(name[-1] if name else list(listed)[-1], []).extend(fields)
    assert listed.keys() == received.keys()
    assert not [(name, field) for name in listed for field in listed[name] if not hasattr(received[name], field)]
