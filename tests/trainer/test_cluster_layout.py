"""The layout with which `tandem.train` starts the loop on a cluster's head."""

import contextlib

import pytest

import tandem
from tandem import api
from tandem.config.files import dump_config
from tandem.launch.cluster.placement import place_job
from tandem.launch.hardware import Hardware
from tests.launch.shapes import save_shape


@pytest.mark.parametrize(("restart", "expected"), [(False, (4, 4)), (True, (2, 8))])
def test_the_head_keeps_an_earlier_runs_shards_or_else_chooses_those_that_fit(tmp_path, monkeypatch, restart, expected):
    run = tmp_path / "run"
    config = tandem.load_config(
        {"model": {"name": save_shape(tmp_path, "llama-3.1-8b")}, "run": {"dir": run}},
        {"cluster.nodes": 2, "trainer.activation_checkpointing": True},
    )
    earlier = tandem.load_config(config, {"trainer.parallel.replicas": 4, "trainer.parallel.shard": 4})
    (run / "checkpoints/step-000001").mkdir(parents=True)
    (run / "config.toml").write_text(dump_config(earlier))
    here = Hardware(tuple("01234567"), 8, 80 * 2**30)
    layouts = []

    def prepare(placed, *_):
        layouts.append((placed.trainer.parallel.replicas, placed.trainer.parallel.shard))
        return contextlib.nullcontext((None, None))

    monkeypatch.setattr(api, "this_machine", lambda: here)
    monkeypatch.setattr(api.Membership, "find", lambda config: "the head")
    monkeypatch.setattr(
        api, "take_part", lambda _, __, run_the_loop: run_the_loop(place_job(config, here).config, None)
    )
    monkeypatch.setattr(api, "prepare", prepare)
    monkeypatch.setattr(api, "start_or_resume", lambda *_: None)
    tandem.train(config, restart=restart)
    assert layouts == [expected]
