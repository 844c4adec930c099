"""Run folders that were damaged, moved, or given another length."""

import contextlib
import shutil

import pytest

import tandem
from tandem.cli import main
from tandem.monitor import trackers
from tests.resume.compare import differences
from tests.resume.test_resume import At, crash, train_until
from tests.support import steps, train, weights


def spoil(file, how):
    data = file.read_bytes()
    if how == "delete":
        file.unlink()
    else:
        file.write_bytes(data[: len(data) // 2] if how == "cut" else data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


def evaluated(project):
    return {"data__eval": project.with_name("rows.jsonl"), "eval__keep_best": True}


def test_a_finished_runs_damaged_model_is_named_and_can_be_exported_again(project):
    settings = {"lora__rank": 2, "run__steps": 1, **evaluated(project)}
    run = train(project, **settings).run_dir
    for name, how, fix in [
        ("best/model.safetensors", "flip", "Restore best/"),
        ("adapter/adapter_model.safetensors", "delete", "tandem export"),
        ("model/tokenizer.json", "cut", "tandem export"),
        ("model/model.safetensors", "flip", "tandem export"),
    ]:
        before = (run / name).read_bytes()
        spoil(run / name, how)
        with pytest.raises(tandem.TandemError, match=f"{name} (has changed|is missing).*{fix}"):
            train(project, **settings)
        (run / name).write_bytes(before)
    shutil.rmtree(run / "model")
    with pytest.raises(tandem.TandemError, match="model/ is missing"):
        train(project, **settings)
    assert main(["export", str(run), str(project.with_name("again"))]) == 0
    assert (project.parent / "again/model.safetensors").read_bytes() == before


def test_a_run_whose_rate_follows_evaluations_resumes_with_its_whole_folder(project):
    schedule = {"optimizer__schedule": "reduce_lr_on_plateau", "optimizer__schedule_args": {"patience": 0}}
    settings = {"run__steps": 4, "run__eval_every": 1, "run__checkpoint_every": 3, **schedule, **evaluated(project)}
    whole = train(project, "whole", **settings)
    train_until(3, project, **settings)
    held_out = project.with_name("other.jsonl")
    held_out.write_text('{"prompt": "a"}\n')
    for key, value in [("eval__samples", 2), ("run__eval_every", 2), ("data__eval", held_out)]:
        with pytest.raises(tandem.InputError, match=f"  {key.replace('__', '.')}: "):
            train(project, **settings | {key: value})
    resumed = train(project, **settings)
    assert [line["kind"] for line in resumed.metrics] == ["eval", *["step", "eval"] * 4]
    assert differences(whole.run_dir, resumed.run_dir) == []


def test_the_context_limit_counts_where_it_truncates_prompts(project):
    train(project, data__overlong="truncate", run__steps=1)
    with pytest.raises(tandem.InputError, match=r"generator\.max_context_tokens: unset is now 30"):
        train(project, data__overlong="truncate", generator__max_context_tokens=30)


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
    (run / "metrics.jsonl").write_text('{"step": "one"}\n')
    assert weights(train(project, **evaluated(project))) == usual_weights()
    for words in ("best/eval.json", "no whole line for step 1"):
        assert words in caplog.text


def test_trackers_get_the_same_metrics_of_earlier_steps_as_of_new_ones(project, monkeypatch):
    sent = []
    tracker = contextlib.nullcontext((lambda step, values: sent.append(values), 0))
    monkeypatch.setattr(trackers, "_tensorboard", lambda *_: tracker)
    train(project, run__steps=1)
    train(project, run__steps=2, run__report_to=["tensorboard"])
    earlier, new = sent
    assert earlier.keys() == new.keys()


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
