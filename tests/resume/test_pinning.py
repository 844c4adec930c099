"""What a run takes from the hub stays at its first commit. The hub here is only a cache."""

import json
import shutil
import stat

import datasets
import huggingface_hub
import pytest

import tandem
from tandem.cli import main
from tandem.run.pinning import pin
from tests.support import save_tiny_model, train, weights

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Leaves a new cache as a download of `main` does."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def publish(name, commit, folder, kind="model"):
        repo = tmp_path / "cache" / f"{kind}s--{name.replace('/', '--')}"
        shutil.copytree(folder, repo / "snapshots" / commit)
        (repo / "refs").mkdir(exist_ok=True)
        (repo / "refs/main").write_text(commit)

    return publish


def test_a_resume_and_an_export_keep_the_first_commit_and_a_restart_takes_the_newest(project, publish, usual_weights):
    settings = {"model__name": "someone/tiny", "lora__rank": 2}
    publish("someone/tiny", FIRST, project.with_name("tiny"))
    run = train(project, run__steps=1, **settings).run_dir
    publish("someone/tiny", SECOND, save_tiny_model(project.with_name("other"), seed=1))
    assert weights(train(project, **settings)) == usual_weights(lora__rank=2)
    assert main(["export", str(run), str(project.with_name("out")), "--step", "2"]) == 0
    assert (project.parent / "out/model.safetensors").read_bytes() == usual_weights(lora__rank=2, run__steps=2)
    with pytest.raises(tandem.InputError, match=f'model.revision: "{FIRST}" is now "{SECOND}"'):
        train(project, model__revision=SECOND, **settings)
    train(project, restart=True, run__steps=1, **settings)
    assert tandem.load_config(run / "config.toml").model.revision == SECOND
    assert {stat.S_IMODE((run / name).stat().st_mode) for name in ("config.toml", "run.json")} == {0o600}


def test_each_thing_from_the_hub_is_pinned(project, publish):
    tiny = project.with_name("tiny")
    adapter = project.with_name("adapter")
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "base_model_name_or_path": "a/base"}))
    settings = {
        "model.name": adapter,
        "teacher.name": "a/teacher",
        "rewards": [{"model": "a/judge"}],
        "data.train": ["a/sums", project.with_name("rows.jsonl")],
        "data.eval": "a/sums",
    }
    config = tandem.load_config(project, settings)
    commits = {}
    for commit in (FIRST, SECOND):
        for name in ("a/base", "a/teacher", "a/judge"):
            publish(name, commit, tiny)
        publish("a/sums", commit, tiny, kind="dataset")
        pinned = pin(config, commits)
        on_hub, local = pinned.data.train
        of_models = [pinned.model.base_revision, pinned.teacher.revision, pinned.rewards[0].revision]
        assert [*of_models, on_hub.revision, pinned.data.eval_revision] == [FIRST] * 5 and local.revision is None


def test_a_resume_asks_for_the_first_commit_of_its_data(project, publish, monkeypatch):
    def load_dataset(*_, revision=None, **__):
        return datasets.DatasetDict(train=datasets.Dataset.from_list([{"prompt": revision or "main"}]))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    for steps, commit in enumerate((FIRST, SECOND), start=1):
        publish("a/sums", commit, project.with_name("tiny"), kind="dataset")
        run = train(project, data__train="a/sums", run__steps=steps).run_dir
    assert FIRST in (run / "rollouts/step-000002.jsonl").read_text()
