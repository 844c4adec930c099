"""Data that is read as training goes."""

import itertools
import json
import random
import re
import runpy
import signal
import sys

import datasets
import pytest
import torch

from tandem.cli import main
from tandem.config.data import DataConfig
from tandem.data import Encoder, MixedPrompts, RunStart, open_mix, stream_of
from tandem.errors import InputError
from tandem.types import TrainerState
from tests import preloaded
from tests.resume.compare import differences
from tests.support import rollouts, save_tiny_model, slow, train

STATE = TrainerState()


@pytest.fixture
def stream(tokenizer):
    def stream(data, seed=0, limit=None, steps=100, **settings):
        config = DataConfig(chat=False, **settings)
        mix = open_mix(data or config.train, config, "train", start=RunStart(seed, train_prompts=steps))
        return stream_of(MixedPrompts(mix, Encoder(tokenizer, config), limit), config.shuffle, seed)

    return stream


def texts(stream, count, state=STATE):
    return [prompt.content for prompt in stream.take(count, state)]


def kinds(make):
    """Each kind of object, with the row `make(index)` for six indices."""

    class Indexed:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            assert index < 6
            return {"prompt": make(index)}

    class TorchIndexed(Indexed, torch.utils.data.Dataset):
        pass

    class TorchStream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"prompt": make(index)} for index in range(6))

    indices = datasets.Dataset.from_dict({"index": range(6)})
    return {
        "transform": indices.with_transform(lambda batch: {"prompt": list(map(make, batch["index"]))}),
        "torch": TorchIndexed(),
        "any class": Indexed(),
        "torch stream": TorchStream(),
        "stream": indices.to_iterable_dataset().map(lambda row: {"prompt": make(row["index"])}),
    }


KINDS = ["transform", "torch", "any class", "torch stream", "stream"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_is_made_when_its_turn_comes(stream, kind):
    level = ["a"]
    prompts = stream(kinds(lambda index: f"{level[0]}{index}")[kind], shuffle=False)
    assert texts(prompts, 2) == ["a0", "a1"]
    level[0] = "b"
    assert texts(prompts, 6) == ["b2", "b3", "b4", "b5", "b0", "b1"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_position_gives_the_same_rows_again_even_if_they_are_random(stream, kind):
    data = kinds(lambda index: f"{index} {random.random()}")[kind]
    prompts = stream(data)
    whole = texts(prompts, 15)
    assert len(set(whole)) == 15
    for again in (prompts, stream(data)):
        again.position = 8
        assert texts(again, 7) == whole[8:]


@pytest.mark.parametrize("kind", KINDS)
def test_as_evaluation_data_it_is_read_whole(read, kind):
    assert [row["prompt"] for row in read(kinds(str)[kind], "eval")] == list("012345")


def test_the_order_is_that_of_a_list_or_of_trl(stream, caplog):
    data = kinds(str)
    assert texts(stream(data["torch"], 3, steps=None), 12) == texts(stream(list("012345"), 3), 12)
    assert texts(stream(data["stream"], 3), 6) == [row["prompt"] for row in data["stream"].shuffle(seed=3)]
    assert "1,000 rows ahead" in caplog.text


def test_a_stream_may_be_endless(stream):
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(str, itertools.count())

    assert texts(stream(Endless()), 3) == ["0", "1", "2"]
    with pytest.raises(InputError, match=r"run\.steps: is required"):
        stream(Endless(), steps=None)


def seeds(seed, trainer_state):
    return {"prompt": f"{seed} at {trainer_state.step}", "Drawn": random.random()}


def test_a_function_gets_a_new_seed_and_the_state(stream):
    taken = stream(seeds).take(50, TrainerState(step=7))
    given = [int(prompt.content.removesuffix(" at 7")) for prompt in taken]
    assert [prompt.columns["drawn"] for prompt in taken] == [random.Random(seed).random() for seed in given]
    other_run = [int(text.split()[0]) for text in texts(stream(seeds, seed=1), 50)]
    [part] = open_mix(seeds, DataConfig(), "eval", start=RunStart(eval_prompts=50)).parts
    held_out = [int(prompt.content.split()[0]) for prompt in part.rows.prompts()]
    assert len({*given, *other_run, *held_out}) == 150
    assert max(given + other_run) < min(held_out) < max(held_out) < 2**32


def test_functions_mix_with_files(stream, write):
    name = f"{write('tasks.py', 'row = lambda seed, state: str(seed)')}:row"
    sources = [{"source": name, "name": "a"}, {"source": name, "name": "b"}, str(write("c.csv", "prompt,x\nc,1\n"))]
    taken = stream(None, train=sources).take(6, STATE)
    assert [(prompt.source_name, prompt.columns["x"]) for prompt in taken] == [("a", None), ("b", None), ("c", "1")] * 2
    assert len({prompt.content for prompt in taken}) == 5


def test_overlong_rows(stream):
    data = kinds(lambda index: "x" * 9 * (index % 2 == 0) + str(index))["torch"]
    assert texts(stream(data, limit=5, shuffle=False), 4) == ["1", "3", "5", "1"]
    assert [len(p.ids) for p in stream(data, limit=5, shuffle=False, overlong="truncate").take(2, STATE)] == [5, 2]
    with pytest.raises(InputError, match="row 1: the prompt is longer than 5 tokens"):
        texts(stream(data, limit=5, shuffle=False, overlong="error"), 1)
    with pytest.raises(InputError, match="1,000 prompts in a row were too long"):
        texts(stream(data, limit=1), 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda seed: "a", "must take two arguments"),
        (lambda seed, state: None, r"data\.train, seed \d+: None is not a row"),
        (lambda seed, state: {"question": "a"}, "no column 'prompt'"),
        (lambda seed, state: "" if state.step else "a", r"seed \d+: the prompt is empty"),
        (
            lambda seed, state: {"prompt": "a", "image": "a.png" * state.step},
            r"seed \d+: in the column 'image', there is no image file",
        ),
        ("/no/tasks.py:row", r"data\.train: there is no file"),
    ],
)
def test_mistakes(stream, function, message):
    with pytest.raises(InputError, match=message):
        texts(stream(function), 1, TrainerState(step=1))


TASKS = """
import os, pathlib, random, signal

def row(seed, trainer_state):
    fuse = pathlib.Path(__file__).with_name("fuse")
    if trainer_state.step == 4 and fuse.exists():
        fuse.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return {"prompt": f"{trainer_state.step}/{trainer_state.total_steps}: {random.random():.6f} {'a' * (seed % 3)}"}
"""


def curriculum(project):
    (project.parent / "tasks.py").write_text(TASKS)
    project.write_text(project.read_text().replace("rows.jsonl", "tasks.py:row"))
    return project


def test_a_run_gives_the_function_the_state_of_the_sampling_weights(project):
    result = train(curriculum(project), rollout__max_lag=1, generator__placement="shared")
    assert [rollouts(result, step)[0]["prompt"][:3] for step in (1, 2, 3)] == ["0/3", "0/3", "1/3"]
    (project.parent / "tasks.py").write_text(TASKS.replace("== 4", "== 5"))
    with pytest.raises(InputError, match=r"data\.train: .*changed"):
        train(project, rollout__max_lag=1, generator__placement="shared", run__steps=4)


@pytest.mark.parametrize(("lag", "placement"), [slow(0, "shared"), slow(2, "shared"), slow(1, "separate")])
def test_a_curriculum_gives_the_same_bytes_after_a_kill(project, lag, placement):
    flags = f"--rollout.max_lag {lag} --generator.placement {placement} --run.steps 7 --run.checkpoint_every 1"
    flags += " --rollout.resample_rounds 1 --rollout.max_new_tokens 6 --data.max_prompt_tokens 33"
    command = [sys.executable, "-m", "tandem", "train", str(curriculum(project)), *flags.split(), "--run.dir"]
    alone, killed = project.parent / "alone", project.parent / "killed"
    first = preloaded.run([*command, str(alone)], timeout=300)
    assert first.returncode == 0, first.stderr
    assert "is dropped" in first.stdout + first.stderr
    (project.parent / "fuse").touch()
    assert preloaded.run([*command, str(killed)], timeout=300).returncode == -signal.SIGKILL
    resumed = preloaded.run([*command, str(killed)], timeout=300)
    assert re.search("after step [234]", " ".join((resumed.stdout + resumed.stderr).split()))
    assert differences(alone, killed) == []


@pytest.mark.slow
def test_the_curriculum_of_the_manual_on_reasoning_gym(pytestconfig, tmp_path, monkeypatch):
    page = (pytestconfig.rootpath / "docs/how-to/curriculum.md").read_text()
    model = str(save_tiny_model(tmp_path / "tiny"))
    for name, text in re.findall(r'title="(.+?)"\n(.*?)```', page, re.DOTALL):
        (tmp_path / name).write_text(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model))
    monkeypatch.chdir(tmp_path)
    assert main(["train", "config.toml"]) == 0
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["terms"] for line in lines if "loss" in line] == [2] * 4 + [3] * 4 + [4] * 4

    tasks = runpy.run_path("tasks.py")
    entry = tasks["task"](5, 3)["entry"]
    right = sum(map(int, re.findall(r"[+-]?\d+", entry["metadata"]["expression"].replace(" ", ""))))
    answers = [f"It is {right}.", f"It is {right + 1}.", "No idea."]
    assert tasks["correct"](answers, [entry] * 3, [3] * 3, lambda *_: None) == [1, 0, 0]
