import runpy
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem import Config, InputError, load_config
from tandem.config.files import dump_config
from tandem.config.keys import parse_value

TOML = """
[model]
name = "owner/model"
[data]
train = "rows.jsonl"
system_prompt = "Réfléchis"
[[rewards]]
function = "rewards.py:score"
[optimizer]
lr = 1e-5
[run]
seed = 10
"""
YAML = """
model: {name: owner/model}
data: {train: rows.jsonl, system_prompt: Réfléchis}
rewards:
  - function: rewards.py:score
optimizer:
  lr: 1e-5
run:
  seed: 010
"""


def write(folder, name, text, encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.parametrize(("name", "text"), [("a.toml", TOML), ("a.yaml", YAML), ("a.YML", YAML)])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_toml_and_yaml_as_editors_save_them(tmp_path, name, text, encoding, newline):
    config = load_config(write(tmp_path, name, text.replace("\n", newline), encoding))
    assert (config.optimizer.lr, config.run.seed, config.data.system_prompt) == (1e-5, 10, "Réfléchis")
    assert config == load_config(write(tmp_path, "a.toml", TOML))


def test_paths_follow_the_file_and_overrides_follow_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(write(tmp_path / "sub", "job.toml", TOML), {"data.eval": "test.jsonl"})
    assert (config.model.name, config.data.train) == ("owner/model", str(tmp_path / "sub/rows.jsonl"))
    assert config.rewards[0].function == f"{tmp_path}/sub/rewards.py:score"
    assert (config.data.eval, config.run.dir) == (str(tmp_path / "test.jsonl"), str(tmp_path / "runs/job"))
    (tmp_path / "sub/owner/model").mkdir(parents=True)
    assert load_config("sub/job.toml").model.name == str(tmp_path / "sub/owner/model")


@given(st.text(), st.floats(0, 1), st.lists(st.text(min_size=1), max_size=3), st.none() | st.integers(1, 64))
def test_a_saved_config_reads_back_the_same(prompt, lr, stop, rank):
    overrides = {"data.system_prompt": prompt, "optimizer.lr": lr, "rollout.stop": stop, "rewards.0.function": "regex"}
    config = load_config({"model": {"name": "owner/model"}}, overrides | ({"lora.rank": rank} if rank else {}))
    assert Config.model_validate(tomllib.loads(dump_config(config))) == config


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("run.seed", "7", 7),
        ("run.dir", "7", "7"),
        ("optimizer.lr", "1e-5", 1e-5),
        ("optimizer.lr", ".5", 0.5),
        ("data.shuffle", "False", False),
        ("data.chat", "true", True),
        ("data.chat", "auto", "auto"),
        ("data.eval", "none", None),
        ("algorithm.scale_rewards", "none", "none"),
        ("data.system_prompt", "[1, 2]", "[1, 2]"),
        ("rollout.stop", '["a", "b"]', ["a", "b"]),
        ("rollout.stop", "</answer>", ["</answer>"]),
        ("rewards.1.name", "true", "true"),
        ("rewards.0.args.limit", "3", 3),
        ("data.chat_template_args", "{enable_thinking = false}", {"enable_thinking": False}),
    ],
)
def test_a_flag_is_read_as_its_keys_type(key, text, value):
    assert (parse_value(key, text), type(parse_value(key, text))) == (value, type(value))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rollout.group_sise": 4}, "rollout.group_sise: unknown key. Did you mean 'group_size'"),
        ({"optimiser.lr": 0.1}, "optimiser: unknown key. Did you mean 'optimizer'"),
        ({"trainer.lr": 0.1}, "trainer.lr: unknown key. Did you mean 'optimizer.lr'"),
        ({"optimizer.learning_rate": 0.1}, "Did you mean 'optimizer.lr'"),
        ({"run.zzz": 1}, "run.zzz: unknown key. The keys here are dir, steps"),
        ({"rewards.0.wieght": 2}, "rewards.0.wieght: unknown key. Did you mean 'weight'"),
        ({"run.steps": "40"}, "run.steps: should be a valid integer, not '40'. Write it as 40"),
        ({"run.steps": True}, "run.steps: should be a valid integer"),
        ({"optimizer.lr": float("nan")}, "optimizer.lr: should be a finite number"),
        ({"rollout.group_size": 1}, "rollout.group_size: should be greater than or equal to 2"),
        ({"rollout.stop": "END"}, r'rollout.stop: .*Write it as \["END"\]'),
        ({"algorithm.loss": "dr-grpo"}, "algorithm.loss: .*Did you mean 'dr_grpo'"),
        ({"data.chat": "maybe"}, "^data.chat: should be 'auto', true or false"),
        ({"model": "owner/model"}, "model: should be a section with keys such as model.name"),
        ({"model": {}}, "model.name: is required"),
        ({"rewards": {"function": "regex"}}, r"\[\[rewards\]\]"),
        ({"rewards.weight": 2}, "rewards is a list of 1. Give an index"),
        ({"rewards.0.model": "a/b"}, "rewards.0: set either `function` or `model`"),
        ({"rewards.0.args.x": None}, "rewards.args"),
        ({"run.steps": 3, "run.epochs": 1}, "run: `steps` and `epochs`"),
        ({"algorithm.updates_per_batch": 65}, "updates_per_batch is more than the 64 samples"),
    ],
)
def test_a_mistake_names_the_key_and_the_fix(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(write(tmp_path, "a.toml", TOML), overrides)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "[model]\nname = owner/model", "not valid TOML.*line 2"),
        ("a.yaml", "run:\n  seed: 1\n  seed: 2", "(?s)`seed` is set twice.*line 3"),
        ("a.yaml", "- a", "mapping of sections"),
        ("a.ini", "", ".toml or .yaml"),
        ("a.toml", "\n# é", "line 2: the text is not UTF-8"),
    ],
)
def test_an_unreadable_file_says_where(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        load_config(write(tmp_path, name, text, "cp1252"))


def test_the_reference_page_is_current(pytestconfig):
    script = runpy.run_path(str(pytestconfig.rootpath / "docs/write_config_reference.py"))
    assert script["page"]() == script["PAGE"].read_text(encoding="utf-8"), "run `make docs`"


def test_a_folder_in_the_working_directory_does_not_shadow_a_name_in_a_file(tmp_path, monkeypatch):
    file = write(tmp_path / "sub", "job.toml", TOML)
    (tmp_path / "owner/model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert load_config(file, {"run.seed": 1}).model.name == "owner/model"
    assert load_config(file, {"model.name": "owner/model"}).model.name == str(tmp_path / "owner/model")


def test_a_link_keeps_its_suffix(tmp_path):
    (tmp_path / "blob").write_text("")
    (tmp_path / "rows.jsonl").symlink_to(tmp_path / "blob")
    assert load_config({"model": {"name": "m"}}, {"data.train": tmp_path / "rows.jsonl"}).data.train.endswith(".jsonl")


def test_a_length_in_a_flag_takes_the_place_of_the_files():
    run = load_config({"model": {"name": "m"}, "run": {"steps": 3}}, {"run.epochs": 2.0}).run
    assert (run.steps, run.epochs) == (None, 2)


def test_pefts_word_for_every_linear_layer():
    assert load_config({"model": {"name": "m"}, "lora": {"target_modules": "all-linear"}}).lora.target_modules is None
