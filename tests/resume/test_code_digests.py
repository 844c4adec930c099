"""Which changes to the user's code and weights a resume notices. Nothing is trained here."""

import subprocess
import sys
from functools import partial

import pytest

import tandem
from tandem.run.identity import Identity
from tandem.run.inputs import Supplied, open_inputs

FILES = {
    "lib/__init__.py": "",
    "lib/bonus.py": "from .deep import VALUE\n\ndef bonus(): return VALUE\n",
    "lib/deep.py": "VALUE = 1\n",
    "unused.py": "",
    "wrapping.py": "def wrap(inner):\n    return lambda *given, **more: inner(*given, **more)\n",
    "own.py": """\
from wrapping import wrap

def score(completions, **kwargs):
    import lib.bonus
    return [lib.bonus.bonus()] * len(completions)

@wrap
def play(episode): return score([0])[0]

def tool(a: int) -> int:
    "Adds."
    return a + score([0])[0]

class Game:
    def reset(self, **row): return "go"
""",
}
SCRIPT = """\
import functools, lib.bonus
from tandem.run.code_digests import object_digests
from wrapping import wrap
STEPS = 3
FACTOR = 2

def helper(): return FACTOR * lib.bonus.bonus()
def plain(completions): return [helper() for _ in completions]
class Scorer:
    @staticmethod
    def one(): return helper()
    def __call__(self, completions): return [self.one()]

wrapped = [plain, wrap(plain), functools.partial(plain), functools.cache(plain), Scorer(), Scorer().__call__]
for each in wrapped:
    print(object_digests("reward", each))
"""


@pytest.fixture
def folder(project):
    for name, text in (FILES | {"script.py": SCRIPT}).items():
        (project.parent / name).parent.mkdir(exist_ok=True)
        (project.parent / name).write_text(text)
    return project.parent


def identity(folder, settings=None, **supplied):
    with open_inputs(tandem.load_config(folder / "config.toml", settings), Supplied(**supplied), "train") as inputs:
        return Identity.of(inputs)


def replace(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rewards.0.function", "{}/own.py:score"),
        ("rollout.agent", "{}/own.py:play"),
        ("rollout.tools", ["{}/own.py:tool"]),
        ("rollout.tools", ["mcp:python {}/own.py"]),
        ("rollout.environment", "{}/own.py:Game"),
    ],
)
def test_a_file_that_named_code_imports_is_watched(folder, key, value, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "wrapping", raising=False)
    settings = {key: [value[0].format(folder)] if isinstance(value, list) else value.format(folder)}
    before = identity(folder, settings)
    (folder / "unused.py").write_text("x = 1\n")
    replace(folder / "lib/deep.py", "1", "2")
    assert list(identity(folder, settings).changes_from(before)) == [f"{key.removesuffix('.function')} (deep.py)"]


def test_a_reward_may_find_its_helper_by_a_path_and_a_name_of_its_own(folder):
    (folder / "rewards.py").write_text(
        f"import importlib, sys\nsys.path.insert(0, {str(folder / 'lib')!r})\n"
        "def count_of_a(completions, **_): return [importlib.import_module('deep').VALUE] * len(completions)\n"
    )
    before = identity(folder)
    replace(folder / "lib/deep.py", "1", "2")
    assert list(identity(folder).changes_from(before)) == ["rewards.0 (deep.py)"]


def test_a_scripts_function_is_watched_however_it_is_wrapped(folder):
    def digests():
        command = [sys.executable, "-B", folder / "script.py"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()

    before = digests()
    assert "acbc6ba07463a36b4fa60e536394e746" in before[0]  # stored runs hold such digests, so they must stay
    replace(folder / "script.py", "STEPS = 3", "# Longer.\nSTEPS = 30")
    assert digests() == before and len(before) == 6
    for file, old, new in [
        ("script.py", "= 2", "= 5"),
        ("script.py", "FACTOR *", "FACTOR +"),
        ("lib/deep.py", "1", "2"),
    ]:
        replace(folder / file, old, new)
        after = digests()
        assert all(map(str.__ne__, before, after)), new
        before = after


def test_a_built_in_reward_goes_by_its_name_and_arguments(folder):
    def digest(function):
        return identity(folder, rewards=[tandem.Reward(function)]).digests["rewards.0 (from Python)"]

    named = identity(folder, {"rewards.0.function": "regex", "rewards.0.args": {"pattern": "a"}}).digests["rewards.0"]
    assert digest(partial(tandem.rewards.regex, pattern="a")) == named
    assert digest(partial(tandem.rewards.regex, pattern="b")) != named


def test_a_change_anywhere_in_a_weight_file_is_noticed(folder):
    file = folder / "tiny/model.safetensors"
    file.write_bytes(b"a" * 2**21)
    before = identity(folder)
    file.write_bytes(b"b" + b"a" * (2**21 - 1))
    assert list(identity(folder).changes_from(before)) == ["model.name"]
