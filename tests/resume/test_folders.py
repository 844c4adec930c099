"""Run folders that were damaged, moved, or given another length."""

import json
import shutil

import pytest

import tandem
from tandem.run import damage
from tests.resume.test_resume import FORMAT_1, At, crash, train_until
from tests.support import count_of_a, steps, train, weights


def spoil(file, how):
    data = file.read_bytes()
    if how == "delete":
        file.unlink()
    else:
        file.write_bytes(data[: len(data) // 2] if how == "cut" else data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


def evaluated(project):
    return {"data__eval": project.with_name("rows.jsonl"), "eval__keep_best": True}


def test_a_finished_runs_models_are_written_again(project, caplog):
    run = train(project, lora__rank=2, run__steps=1).run_dir
    for name, how in [
        ("model/model.safetensors", "flip"),
        ("model/tokenizer.json", "cut"),
        ("adapter/adapter_model.safetensors", "delete"),
    ]:
        before = (run / name).read_bytes()
        spoil(run / name, how)
        train(project, lora__rank=2, run__steps=1)
        assert name in caplog.text and (run / name).read_bytes() == before
    assert (run / "previous/2/model/tokenizer.json").exists()  # the user may have meant it


def test_a_model_without_checksums_is_checked_too(project):
    model = shutil.copytree(project.with_name("tiny"), project.with_name("model"))
    assert damage.model_fault(project.parent, "model", {}) is None
    for name, how in [("tokenizer.json", "cut"), ("model.safetensors", "cut"), ("config.json", "delete")]:
        spoil(model / name, how)
        assert f"model/{name}" in damage.model_fault(project.parent, "model", {})


def test_a_repair_does_not_train_a_run_that_a_callback_stopped(project):
    class Stop(tandem.Callback):
        def on_step(self, state, metrics, groups):
            state.should_stop = True

    first = train(project, python={"callbacks": [Stop()]})
    before = weights(first)
    shutil.rmtree(first.model_dir)
    assert weights(train(project)) == before


def test_every_other_file_of_a_finished_run_is_repaired_or_named(project, caplog):
    settings = {"run__steps": 2, "python": {"rewards": count_of_a}, **evaluated(project)}
    run = train(project, **settings).run_dir
    files = [path for path in run.rglob("*") if path.is_file() and path.stat().st_size and path.parent.name != "model"]
    assert {"best", "checkpoints", "rollouts", "run.json"} <= {file.relative_to(run).parts[0] for file in files}
    for file in files:
        before = file.read_bytes()
        for how in ("cut", "delete"):
            spoil(file, how)
            caplog.clear()
            try:
                train(project, **settings)
                said = caplog.text
            except tandem.TandemError as error:
                said = str(error)
            assert file.name in said or file.read_bytes() == before, (file, how)
            file.write_bytes(before)


def test_a_run_that_never_had_a_best_model_does_not_miss_one(project, caplog):
    def never(completions, **kwargs):
        return [None] * len(completions)

    for _ in range(2):
        train(
            project, python={"rewards": [count_of_a, never]}, run__steps=1, eval__reward="never", **evaluated(project)
        )
    assert "holds a finished run" in caplog.text and "best/ is missing" not in caplog.text


@pytest.mark.parametrize(
    "mistake",
    [
        {"optimizer__schedule": "reduce_lr_on_plateau"},
        {"algorithm__sync_ref_model": True, "algorithm__beta": 0.1, "lora__rank": 2},
    ],
)
def test_a_restart_that_is_refused_leaves_the_earlier_run_in_place(project, mistake):
    first = train(project, run__steps=1)
    with pytest.raises(tandem.InputError, match=r"^(optimizer\.schedule|algorithm\.sync_ref_model): "):
        train(project, restart=True, **mistake)
    assert (first.model_dir / "model.safetensors").exists()


def test_a_resumed_run_names_what_it_has_lost(project, usual_weights, caplog):
    train_until(2, project, **evaluated(project))
    run = project.with_name("run")
    spoil(run / "best/eval.json", "cut")
    spoil(run / "rollouts/step-000001.jsonl", "delete")
    (run / "metrics.jsonl").write_text('{"step": "one"}\n')
    assert weights(train(project, **evaluated(project))) == usual_weights()
    for words in ("best/eval.json", "step-000001.jsonl is missing", "no whole line for step 1 (and 1 more)"):
        assert words in caplog.text


@pytest.mark.parametrize("values", [{"revision": "x"}, {"digests": None}, {"config": []}, {"finished_step": []}])
def test_a_run_json_with_wrong_values_is_named(tmp_path, values):
    project = shutil.copytree(FORMAT_1, tmp_path / "project")
    file = project / "run/run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))
    with pytest.raises(tandem.InputError, match=r"cannot read .*run\.json"):
        tandem.train(project / "config.toml")


def test_a_copied_run_continues_in_its_own_place(project, usual_weights):
    train_until(2, project)
    copy = shutil.copytree(project.with_name("run"), project.with_name("copy"))
    config = copy / "config.toml"
    assert tandem.load_config(config, {"run.dir": "/elsewhere"}).run.dir == "/elsewhere"
    result = tandem.train(config, callbacks=[At(crash, step=1)])
    assert result.run_dir == copy and weights(result) == usual_weights()
    assert not (project.parent / "run/model").exists()
    config.write_text(config.read_text().replace(str(copy), "/edited"))
    assert tandem.load_config(config).run.dir == "/edited"


def test_a_run_cannot_end_before_its_checkpoint(project, usual_weights):
    train_until(4, project, run__steps=8)
    with pytest.raises(tandem.InputError, match=r"saved at step 4.*cannot end after 3"):
        train(project, run__steps=3)
    assert weights(train(project, run__steps=5)) == usual_weights(run__steps=5)


def test_a_step_that_the_length_cut_short_is_taken_again(project, usual_weights):
    settings = {"algorithm__updates_per_batch": 3}
    train(project, run__updates=4, **settings)
    longer = train(project, run__updates=8, **settings)
    assert weights(longer) == usual_weights(run__updates=8, **settings)
    assert [line["step"] for line in steps(longer)] == [1, 2, 3]

    shutil.rmtree(longer.run_dir / "checkpoints/step-000002")
    with pytest.raises(tandem.InputError, match="middle of step 3"):
        train(project, run__updates=9, **settings)


def test_a_stretched_schedule_says_that_it_is_no_fresh_run(project, caplog):
    train(project, optimizer__schedule="linear", run__steps=1)
    train(project, optimizer__schedule="linear", run__steps=2)
    assert "cannot give the weights of a fresh run" in caplog.text
