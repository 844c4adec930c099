import shlex
from pathlib import Path

import pytest

import tandem
from tandem.cli import main

QUICKSTART = Path(__file__).parents[2] / "recipes" / "quickstart.toml"


def test_the_starter_is_the_quickstart_in_a_folder_of_its_own(tmp_path, capsys):
    folder = tmp_path / "new" / "my task"
    assert main(["init", str(folder)]) == 0
    *command, path = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert command == ["tandem", "train"]
    starter, quickstart = tandem.load_config(path), tandem.load_config(QUICKSTART)
    assert starter.run.dir == str(folder / "run")
    assert not any(file.is_symlink() for file in folder.iterdir())
    assert Path(starter.data.train).parent == folder
    assert Path(starter.data.train).read_bytes() == Path(quickstart.data.train).read_bytes()
    paths = {"data": {"train", "eval"}, "rewards": {0: {"function"}}, "run": {"dir"}}
    assert starter.model_dump(exclude=paths) == quickstart.model_dump(exclude=paths)


@pytest.mark.parametrize("name", ["config.toml", "test.jsonl"])
def test_a_users_file_is_never_overwritten(tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    assert main(["init", str(tmp_path)]) == 2
    assert name in capsys.readouterr().err
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}


def test_other_files_are_no_obstacle_but_a_file_is_no_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["init", str(tmp_path)]) == 0
    assert main(["init", str(tmp_path / "notes.txt")]) == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"
