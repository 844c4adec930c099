"""Folders that are replaced whole or not at all."""

import pytest

from tandem.system.storage import CannotWrite, write_folder


def contents(root):
    return {str(file.relative_to(root)): file.read_text() for file in root.rglob("*") if file.is_file()}


@pytest.fixture(
    params=[[".model.partial"], [".model.partial", "model"], [".model.old", ".model.partial"], [".model.old", "model"]],
    ids=["first write", "second write", "between the renames", "after the renames"],
)
def killed(request, tmp_path):
    """A folder in which `write_folder` was killed at one of these moments."""
    for name in request.param:
        (tmp_path / name).mkdir()
        (tmp_path / name / "earlier").write_text("half" if "partial" in name else "whole")
    return tmp_path


def test_a_write_after_a_kill_succeeds(killed):
    write_folder(killed / "model", lambda folder: (folder / "weights").write_text("new"))
    assert contents(killed) == {"model/weights": "new"}


def test_a_write_that_fails_after_a_kill_leaves_the_last_whole_folder(killed):
    had_one = "whole" in contents(killed).values()
    with pytest.raises(CannotWrite):
        write_folder(killed / "model", lambda folder: (folder / "no" / "weights").write_text("new"))
    assert contents(killed) == ({"model/earlier": "whole"} if had_one else {})
