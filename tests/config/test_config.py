import json
import re
import runpy
import tomllib

import pytest
import tomli_w
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem import Config, InputError, load_config
from tandem.config.files import dump_config
from tandem.config.keys import all_keys, parse_value, set_key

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
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_toml_and_yaml_as_editors_save_them(tmp_path, name, text, encoding, newline):
    config = load_config(write(tmp_path, name, text.replace("\n", newline), encoding))
    assert (config.optimizer.lr, config.run.seed, config.data.system_prompt) == (1e-5, 10, "Réfléchis")
    assert config == load_config(write(tmp_path, "a.toml", TOML))


@pytest.mark.parametrize(
    ("text", "warns"),
    [("End with #### 4", True), ("#### 4", True), ("Say # 4", False), ("Say it # 4", True), ("'Say it' # 4", False)],
)
def test_text_that_a_yaml_comment_cuts_is_reported(tmp_path, caplog, text, warns):
    load_config(write(tmp_path, "a.yaml", f"model: {{name: m}}\ndata:\n  system_prompt: {text}\n"))
    assert ("`system_prompt` ends at its `#`" in caplog.text) == warns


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
        ({"rollout.group_size": 1}, "^rollout.group_size: .*at least 2"),
        ({"rollout.stop": "END"}, "rollout.stop: .*Put it in brackets"),
        ({"algorithm.loss": "dr-grpo"}, "algorithm.loss: .*Did you mean 'dr_grpo'"),
        ({"data.chat": "maybe"}, "^data.chat: should be 'auto', true or false"),
        ({"model": "owner/model"}, "model: should be a section with keys such as model.name"),
        ({"model": {}}, "model.name: is required"),
        ({"rewards": {"function": "regex"}}, r"\[\[rewards\]\]"),
        ({"rewards.weight": 2}, "rewards is a list of 1. Give an index"),
        ({"rewards.0.model": "a/b"}, "rewards.0: set either `function` or `model`"),
        ({"rewards.0.args.x": None}, "rewards.0.args.x: TOML cannot hold"),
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
        ("a.yaml", "run:\n  seed: 1\n  seed: 2", "line 3 .*a key is set twice"),
        ("a.yaml", "- a", "mapping of sections"),
        ("a.yaml", "", "mapping of sections"),
        ("a.ini", "", ".toml or .yaml"),
        ("a.toml", "\n# Ñêîëüêî áóäåò 2+2?", "line 2: this is not valid utf-8.*Save the file as UTF-8"),
        ("a.yaml", "model: {revision: 2024-13-45}", "not valid YAML: month must be"),
        ("a.yaml", "run: {seed: !!bool maybe}", "not valid YAML"),
        ("a.yaml", "model: {name: m, revision: 2024}", "model.revision: .*Put it in quotes"),
        ("a.yaml", 'model: {name: m}\ndata: {system_prompt: "\\ud83d"}', "data.system_prompt"),
        ("a.yaml", "a: &a [*a]", "nested too deeply"),
        ("a.toml", 'run.dir = "a\\u0000"', "run.dir: this cannot be a path"),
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


SECRETS = {
    "tools.toml": 'rollout.tools = "mcp:server --api-key sk-SECRET"',
    "quote.toml": 'rollout.tools = ["mcp:server --api-key \'sk-SECRET"]',
    "args.toml": 'generator.args = "--api-key sk-SECRET"',
    "section.toml": 'generator = "--api-key sk-SECRET"',
    "rewards.toml": 'rewards = {function = "judge", args = {key = "sk-SECRET"}}',
    "entry.toml": 'rewards = [{function = "judge", args = "key=sk-SECRET"}]',
    "syntax.toml": "generator.args = [--api-key sk-SECRET]",
    "syntax.yaml": "generator: {args: [--api-key, sk-SECRET}",
    "twice.yaml": "data: {chat_template_args: {key: sk-SECRET, key: sk-SECRET2}}",
}


@pytest.mark.parametrize("name", SECRETS)
def test_an_error_never_shows_a_free_form_setting(tmp_path, name):
    with pytest.raises(InputError) as refusal:
        load_config(write(tmp_path, name, SECRETS[name]))
    assert "SECRET" not in str(refusal.value)


def test_each_kind_of_path_is_made_absolute_by_its_type(tmp_path):
    (tmp_path / "server.py").touch()
    token = "x" * 900  # longer than the name of any file
    values = {
        "model": {"name": "owner/model"},
        "data": {"train": ["a.jsonl", "owner/set"], "chat_template": "chat"},
        "rewards": [{"function": "regex", "args": {"function": "a.py:f"}}, {"function": "pkg.mod:f"}],
        "rollout": {"tools": ["a.py:f", f"mcp:python server.py {token}"], "environment": "a.py:Game"},
        "algorithm": {"loss": "a.py:f"},
        "generator": {"python": "python3"},
        "run": {"dir": "run"},
    }
    config = load_config(write(tmp_path, "a.toml", tomli_w.dumps(values)), {"data.train.0.weight": 2})
    assert [source.source for source in config.data.train] == [f"{tmp_path}/a.jsonl", "owner/set"]
    assert (config.data.chat_template, config.run.dir) == (f"{tmp_path}/chat", f"{tmp_path}/run")
    assert [reward.function for reward in config.rewards] == ["regex", "pkg.mod:f"]
    assert config.rewards[0].args == {"function": "a.py:f"}
    assert config.rollout.tools == [f"{tmp_path}/a.py:f", f"mcp:python {tmp_path}/server.py {token}"]
    assert (config.rollout.environment, config.algorithm.loss) == (f"{tmp_path}/a.py:Game", f"{tmp_path}/a.py:f")
    assert config.generator.python == "python3"


NUMBERS = [key for key, field in all_keys() if re.search(r"\b(int|float)\b", str(field.annotation))]


@pytest.mark.parametrize("text", ["1e308", "-1e308", "9" * 40, "9" * 5000, "[" * 5000], ids=lambda text: text[:9])
def test_every_number_has_a_limit(text):
    assert len(NUMBERS) > 50
    for key in NUMBERS:
        key = re.sub(r"^(rewards|data\.train|data\.eval)\.", r"\1.0.", key)
        with pytest.raises(InputError, match=key) as refusal:
            load_config({"model": {"name": "m"}, "rewards": [{"function": "f"}]}, {key: parse_value(key, text)})
        assert len(str(refusal.value)) < 600


SCALARS = st.booleans() | st.integers() | st.floats() | st.dates() | st.text(max_size=4)
SCALARS |= st.sampled_from(["no", "1e-6", "4:00:00", "007", "auto", "~", "=", "0o7", "1_0", ".5"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner))


class QuotingDumper(yaml.SafeDumper):
    """Puts text in quotes, as TOML must."""


QuotingDumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([key for key, _ in all_keys()] + ["rewards.args.x"] * 20), VALUES)
def test_any_value_is_taken_or_refused_alike_in_toml_and_yaml(tmp_path_factory, key, value):
    values = {"model": {"name": "m"}, "rewards": [{"function": "f"}]}
    set_key(values, key.replace("rewards.", "rewards.0."), value)
    outcomes = []
    texts = {"any.toml": tomli_w.dumps(values), "any.yaml": yaml.dump(values, Dumper=QuotingDumper, sort_keys=False)}
    for name, text in texts.items():
        try:
            outcomes.append(tomllib.loads(dump_config(load_config(write(tmp_path_factory.getbasetemp(), name, text)))))
        except InputError:
            outcomes.append("refused")
    assert json.dumps(outcomes[0], sort_keys=True, default=repr) == json.dumps(
        outcomes[1], sort_keys=True, default=repr
    )


@pytest.mark.parametrize(
    ("in_yaml", "in_toml"),
    [
        ("lora:", "[lora]"),
        ("lora: null", ""),
        ("data: {shuffle: no, <<: {chat: On}}", "data = {shuffle = false, chat = true}"),
        ("data: {chat_template_args: {a: [off, 'no']}}", 'data.chat_template_args = {a = [false, "no"]}'),
        ("slurm: {time: 4:00:00}", 'slurm.time = "4:00:00"'),
        ("optimizer: {lr: 5e0}", "optimizer.lr = 5.0"),
        ("data: {chat_template_args: {on: -010, 1: 0o17}}", "data.chat_template_args = {on = -10, 1 = 0o17}"),
    ],
)
def test_yaml_means_what_toml_means(tmp_path, in_yaml, in_toml):
    config = load_config(write(tmp_path, "a.yaml", "model: {name: m}\n" + in_yaml))
    assert config == load_config(write(tmp_path, "a.toml", 'model.name = "m"\n' + in_toml))


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (r'data: {system_prompt: "Use \boxed{}"}', "data.system_prompt has a control character"),
        (r'rewards: [{function: regex, args: {pattern: "\bA"}}]', "rewards.0.args.pattern has a control character"),
    ],
)
def test_text_that_the_file_format_changes_is_reported(tmp_path, caplog, text, warning):
    load_config(write(tmp_path, "a.yaml", "model: {name: m}\n" + text))
    [message] = caplog.messages
    assert warning in message


def test_an_override_changes_one_use_of_an_alias(tmp_path):
    file = write(tmp_path, "a.yaml", "model: {name: m}\nrewards: [&first {function: f}, *first]")
    assert [reward.weight for reward in load_config(file, {"rewards.1.weight": 2}).rewards] == [1, 2]
