"""Folders, `datasets` sets and Python objects."""

import json
import subprocess
import sys

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from tandem.config.data import DataConfig
from tandem.data import objects, open_mix, open_rows
from tandem.errors import InputError

TEXTS = [{"prompt": f"q{i}", "answer": f"00{i}"} for i in range(3)]
CHATS = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in TEXTS]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("rows", [TEXTS, CHATS], ids=["text", "chat"])
def test_every_source_gives_the_same_rows(read, tmp_path, rows):
    data = datasets.Dataset.from_list(rows)
    splits = datasets.DatasetDict(test=data.select([0]), train=data)
    data.save_to_disk(tmp_path / "saved")
    splits.save_to_disk(tmp_path / "splits")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=2)
    sources = {
        "list": rows,
        "generator": iter(rows),
        "columns": data.to_dict(),
        "frame": datasets.Dataset.from_list(rows).to_pandas(),
        "arrow": pyarrow.Table.from_pylist(rows),
        "dataset": data.with_format("numpy"),
        "selection": datasets.Dataset.from_list(rows[::-1]).select([2, 1, 0]),
        "dict of splits": splits,
        **{name: tmp_path / name for name in ("saved", "splits", "a.parquet")},
    }
    for name, source in sources.items():
        assert read(source) == rows, name


def test_bare_prompts(read):
    assert read(["a", CHATS[0]["prompt"]], prompt_column="q") == [{"q": "a"}, {"q": CHATS[0]["prompt"]}]


def test_every_row_has_every_column(read):
    assert read([{"prompt": "a"}, {"prompt": "b", "x": 1}]) == [{"prompt": "a", "x": None}, {"prompt": "b", "x": 1}]


def test_a_generator_may_reuse_its_row(read):
    row = {}
    assert read(row.update(other) or row for other in TEXTS) == TEXTS


def test_an_endless_stream_is_refused(read, monkeypatch):
    monkeypatch.setattr(objects, "MAX_ITERATED_ROWS", 100)
    with pytest.raises(InputError, match="goes on for over 100 rows"):
        read("prompt" for _ in range(101))


def test_a_folder_is_split_by_file_names(read, write, tmp_path):
    write("data/train-1.csv", " Prompt,ANSWER\nq2,002\n")
    write("data/train-0.jsonl", jsonl(TEXTS[:2]))
    write("test/a.jsonl", jsonl(TEXTS[:1]))
    write("latest.json", "not data")
    write(".cache/train.json", "not data")
    rows = open_rows(tmp_path, DataConfig(), "train")
    assert [rows[i]["answer"] for i in range(len(rows))] == ["000", "001", "002"]
    assert rows.where(2) == "data/train-1.csv, line 2"
    assert read(tmp_path, "eval") == TEXTS[:1]
    with pytest.raises(InputError, match=r"no split 'dev'.*'train', 'test'.*data\.eval_split"):
        read(tmp_path, "eval", eval_split="dev")


def test_a_folder_without_splits(read, write, tmp_path):
    with pytest.raises(InputError, match="holds no data file"):
        read(tmp_path)
    write("b.jsonl", jsonl(TEXTS[1:]))
    write("a.jsonl", jsonl(TEXTS[:1]))
    assert read(tmp_path) == TEXTS
    with pytest.raises(InputError, match=r"data\.eval has no split 'test'"):
        read(tmp_path, "eval", train=tmp_path, eval=tmp_path)
    write("test.jsonl", jsonl(TEXTS))
    with pytest.raises(InputError, match=r"data\.train has no split 'train'"):
        read(tmp_path)


def test_a_lone_split_is_not_both_trained_and_evaluated_on(read):
    assert read({"train": TEXTS}, "eval") == TEXTS
    with pytest.raises(InputError, match=r"data\.eval has no split 'test'"):
        read({"train": TEXTS}, "eval", train="me/set", eval="me/set")


def test_a_hub_set(read, write, tmp_path, monkeypatch):
    """The hub's place is taken by a folder with the same layout."""
    card = [
        {"config_name": subset, "data_files": [{"split": "train", "path": f"{subset}.jsonl"}]} for subset in ("a", "b")
    ]
    write("repo/README.md", f"---\nconfigs: {json.dumps(card)}\n---\n")
    write("repo/a.jsonl", jsonl(TEXTS))
    write("repo/b.jsonl", jsonl(CHATS))
    load = datasets.load_dataset

    revisions = []

    def load_locally(name, subset, revision):
        revisions.append(revision)
        return load(str(tmp_path / "repo") if name == "me/set" else name, subset, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert read("me/set", subset="b") == read(tmp_path / "repo", subset="b") == CHATS
    with pytest.raises(InputError, match=r"(?s)cannot load 'me/set'.*data\.subset"):
        read("me/set")
    config = DataConfig(
        subset="a", train_revision="v1", train=["me/set", {"source": "me/set", "name": "b", "revision": "v2"}]
    )
    open_mix(config.train, config, "train")
    assert revisions == [None, None, None, "v1", "v2"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (" ", "data.eval: ' ' is no file"),
        ("https://me:KEY@host/a.csv?KEY", "'https://host/a.csv' is no file"),
        (7, "data.eval is of type int"),
        ({"a", "b"}, "data.eval is of type set"),
        ([], "data.eval has no rows"),
        ([{"question": "a"}], "no column 'prompt'. Columns found: 'question'"),
        ({"question": ["a"]}, "no column 'prompt'. Columns found: 'question'"),
        ({"prompt": "ab"}, "not lists of one length"),
        (["a", " "], "data.eval, row 2: the prompt is empty"),
        ([[{"role": "user", "content": " "}]], "row 1: the prompt is empty"),
        ([{"prompt": 7}], "row 1: the prompt is 7"),
        ([[{"speaker": "human", "text": "a"}]], "row 1: message 1 of the prompt"),
        ([[{"role": "user", "content": [{"type": "audio"}]}]], "row 1: message 1 of the prompt"),
    ],
)
def test_mistakes(source, message):
    with pytest.raises(InputError, match=message):
        open_rows(source, DataConfig(), "eval")


def test_a_missing_file_names_its_neighbour(read, write):
    with pytest.raises(InputError, match=r"does not exist. Did you mean 'train.jsonl'"):
        read(write("train.jsonl", "").with_name("trian.jsonl"))


def test_text_files_and_their_mistakes_load_no_heavy_library(write):
    script = """
import contextlib, sys
from tandem.config.data import DataConfig
from tandem.data import open_rows
for source in sys.argv[1:]:
    with contextlib.suppress(ValueError):
        open_rows(source, DataConfig(), "train")
assert not {"torch", "transformers", "datasets", "pandas", "pyarrow"} & set(sys.modules)
"""
    sources = [write("a.jsonl", jsonl(TEXTS)), write("b.csv", "question\na"), "nowhere/a.parquet"]
    subprocess.run([sys.executable, "-c", script, *sources], check=True)


@pytest.mark.parametrize(
    ("train", "test", "settings"),
    [
        ("train/a", "test/strength_training", {}),
        ("train/unit_test_questions", "test/a", {}),
        ("training_data/train-00", "training_data/test", {}),
        ("my_train", "my_train_holdout", {"eval_split": "train_holdout"}),
    ],
)
def test_a_file_is_in_one_split(read, write, tmp_path, train, test, settings):
    write(f"{train}.jsonl", jsonl(TEXTS[:1]))
    write(f"{test}.jsonl", jsonl(TEXTS[1:]))
    assert (read(tmp_path, **settings), read(tmp_path, "eval", **settings)) == (TEXTS[:1], TEXTS[1:])


@pytest.mark.parametrize("name", ["train/test.jsonl", "train_and_test.jsonl"])
def test_a_file_that_names_two_splits_is_refused(read, write, tmp_path, name):
    write(name, jsonl(TEXTS))
    with pytest.raises(InputError, match=f"{name} names the splits 'test' and 'train'"):
        read(tmp_path)


def test_held_out_data_inside_the_training_folder_is_refused(read, write, tmp_path):
    write("a.jsonl", jsonl(TEXTS))
    held_out = write("held/b.jsonl", jsonl(TEXTS))
    for source in (held_out, held_out.parent):
        with pytest.raises(InputError, match=r"held/b\.jsonl would be in both"):
            read(tmp_path, train=tmp_path, eval=source)


PART = {"type": "text", "text": "What is this?"}
WITH_IMAGES = [
    {"prompt": "What is this?", "image": "cat.png"},
    {"prompt": "What is this?", " Images": [{"bytes": b"PNG", "path": None}]},
    {"prompt": [{"role": "user", "content": [PART, {"type": "image"}]}]},
    {"prompt": [{"role": "user", "content": [PART, {"type": "image_url", "image_url": {"url": "cat.png"}}]}]},
    {"prompt": [{"role": "user", "content": [PART | {"image": "cat.png"}]}]},
    {"prompt": [{"role": "user", "content": "What is this?", "images": ["cat.png"]}]},
]


@pytest.mark.parametrize("row", WITH_IMAGES)
def test_a_row_with_an_image_that_cannot_be_shown_is_refused(read, row):
    without = [{"prompt": "a", "image": None, "images": []}, {"prompt": "b", "image": ""}]
    assert len(read(without)) == 2
    with pytest.raises(InputError, match=r"data\.train, row 3: .*image"):
        read([*without, row])
