"""`report_to`, against the real TensorBoard and an offline Weights & Biases."""

import dataclasses
import json
import sys
from unittest import mock

import pytest
import transformers

from tandem import GRPOConfig, GRPOTrainer
from tandem.trl.trackers import tracker_callbacks
from tests.monitor.trackers import offline_wandb, read_tensorboard, read_wandb  # noqa: F401
from tests.trl.cases import ROWS, SMALL_RUN, spread


def rewards_of(trainer):
    return [(line["step"], pytest.approx(line["reward"])) for line in trainer.state.log_history if "reward" in line]


def test_tensorboard_counts_updates_under_trls_names(make_trainer, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "logs"))
    trainer = make_trainer({"report_to": "tensorboard", "max_steps": 4, "num_iterations": 2})
    trainer.train()
    assert read_tensorboard(tmp_path, "logs")("train/reward") == rewards_of(trainer)
    assert len(rewards_of(trainer)) == 4


def test_wandb_gets_the_log_the_completions_and_the_model_but_no_free_form_option(
    model_dir, tmp_path, wandb, monkeypatch, caplog
):
    @dataclasses.dataclass
    class Config(GRPOConfig):
        judge: str = "hunter2"

    monkeypatch.setenv("WANDB_LOG_MODEL", "end")
    secrets = {"chat_template_kwargs": {"any": "hunter2"}, "vllm_server_base_url": "http://me:hunter2@kept"}
    args = Config(tmp_path, report_to="all", run_name="sums", log_completions=True, **secrets, **SMALL_RUN)
    trainer = GRPOTrainer(model_dir, spread, args, ROWS)
    trainer.train()
    assert wandb.run.name == "sums"
    wandb.finish()
    trainer.evaluate(ROWS[:1])
    assert wandb.run is None and "failed" not in caplog.text
    curve = read_wandb(tmp_path)
    for name in ("train/reward", "reward"):
        assert [value for _, value in curve(name)] == [value for _, value in rewards_of(trainer)]
    (run,) = tmp_path.glob("wandb/offline-run-*")
    tables = [json.loads(file.read_text()) for file in run.glob("files/media/table/*")]
    assert [table["columns"] for table in tables] == [["step", "prompt", "completion", "spread", "advantage"]] * 2
    sent = b"".join(file.read_bytes() for file in [*run.glob("*.wandb"), *tmp_path.glob("runs/*/events.*")])
    assert b"model.safetensors" in sent and b"http://kept" in sent and b"hunter2" not in sent
    assert args.judge == "hunter2"


@pytest.mark.parametrize(("given", "expected"), [("lucky-river-7", "sums"), ("mine", "mine")])
def test_wandb_logs_to_the_scripts_own_run(make_trainer, tmp_path, wandb, given, expected):
    trainer = make_trainer({"report_to": "wandb", "run_name": "sums", "max_steps": 1})
    with wandb.init(dir=tmp_path, name=given) as run:
        trainer.train()
        assert wandb.run is run and run.name == expected and run.config["max_steps"] == 1
    curve = read_wandb(tmp_path)
    assert len(curve("train/reward")) == 1 and not curve("reward")


def test_other_trackers_get_the_log_and_cannot_end_a_run(make_trainer, monkeypatch, caplog):
    class Broken(transformers.TrainerCallback):
        def on_log(self, *args, **kwargs):
            raise OSError("no network")

    trackio = mock.Mock()  # it has a run already, as if the script had started one
    integrations = transformers.integrations
    monkeypatch.setitem(sys.modules, "trackio", trackio)
    monkeypatch.setattr(integrations.integration_utils, "is_trackio_available", lambda: True)
    monkeypatch.setitem(integrations.INTEGRATION_TO_CALLBACK, "mlflow", Broken)
    monkeypatch.setattr(integrations, "get_available_reporting_integrations", lambda: ["trackio", "mlflow"])
    trainer = make_trainer({"report_to": ["mlflow", "trackio", "swanlab"], "max_steps": 1})
    trainer.train()
    assert trackio.log.call_args_list[0].args[0]["train/reward"] == trainer.state.log_history[0]["reward"]
    assert not trackio.init.called and not trackio.finish.called
    assert caplog.text.count("mlflow failed") == caplog.text.count("nothing goes to swanlab.") == 1


def test_a_folder_of_logs_is_not_taken_for_its_tracker(tmp_path, monkeypatch, caplog):
    args = GRPOConfig(report_to="wandb")
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    (tmp_path / "wandb").mkdir()
    assert not list(tracker_callbacks(args, print))
    assert "nothing goes to wandb" in caplog.text
