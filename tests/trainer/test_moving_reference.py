import pytest

import tandem
from tests.support import steps, train, weights, write_project

MOVING = {"algorithm__beta": 0.3, "algorithm__sync_ref_model": True, "algorithm__ref_model_sync_steps": 2}


class Crash(tandem.Callback):
    def on_step(self, state, metrics, groups):
        if state.step == 3:
            raise tandem.TandemError("crash")


@pytest.mark.parametrize("lag", [0, 1])
def test_it_moves_on_schedule_and_resumes_exactly(tmp_path, lag):
    project = write_project(tmp_path)
    settings = MOVING | {"algorithm__ref_model_mixup_alpha": 1.0, "run__steps": 5, "rollout__max_lag": lag}
    settings["generator__placement"] = "shared"
    whole = train(project, "whole", **settings)
    assert [line["kl"] == 0 for line in steps(whole)] == [True, False, True, False, True]
    with pytest.raises(tandem.TandemError, match="crash"):
        train(project, python={"callbacks": [Crash()]}, **settings)
    assert weights(train(project, **settings)) == weights(whole)


@pytest.mark.parametrize(("setting", "message"), [({"algorithm__beta": 0.0}, "beta is 0"), ({"lora__rank": 2}, "LoRA")])
def test_it_needs_weights_of_its_own(tmp_path, setting, message):
    with pytest.raises(tandem.InputError, match=rf"^algorithm\.sync_ref_model: .*{message}"):
        train(write_project(tmp_path), **MOVING | setting)
