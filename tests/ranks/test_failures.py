"""What every rank fails at together leaves them serving. Anything else ends the rank."""

import math
import os
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from tandem.errors import Diverged, InputError, NotFinite, TandemError
from tandem.model import build as startup
from tandem.system import interrupts
from tests.ranks.pool import flat, learner_of, on_every_rank
from tests.ranks.test_generation import REQUESTS
from tests.ranks.test_gradients import FIVE_PROMPTS
from tests.ranks.test_weights import train, trained
from tests.support import generate, random_trees, save_tiny_model, set_advantage, tiny_model, updates

pytestmark = pytest.mark.slow


def spoil_the_last_ranks_gradient(worker):
    def once(module, inputs, output):
        handle.remove()
        output.register_hook(lambda gradient: gradient * math.nan)

    if torch.distributed.get_rank() == worker.policy.mesh.ranks - 1:
        handle = worker.policy.model.model.norm.register_forward_hook(once)


def fill_the_last_ranks_disk(worker):
    def once(*_):
        del dcp.FileSystemWriter.write_data
        raise OSError(28, "No space left on device")

    if torch.distributed.get_rank() == worker.policy.mesh.ranks - 1:
        dcp.FileSystemWriter.write_data = once


def spoil_the_last_ranks_weights(worker):
    if torch.distributed.get_rank() == worker.policy.mesh.ranks - 1:
        worker.policy.model.model.norm.weight.data.fill_(math.nan)


def fail_on_rank(worker, rank):
    if torch.distributed.get_rank() == rank:
        raise ValueError("only here")


def signal_rank_zero(worker):
    if torch.distributed.get_rank() == 0:
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_gradient_or_loss_that_is_not_finite_on_one_rank_changes_nothing_on_any(ranks, tied, tmp_path):
    layout = {"replicas": 2, "shard": 2}
    with ranks(4):
        learner, groups = trained(tied, layout), random_trees(0, FIVE_PROMPTS)
        on_every_rank(learner, spoil_the_last_ranks_gradient)
        with pytest.raises(NotFinite, match="gradient of update 2 is not finite"):
            updates(learner, groups, pytest.fail)
        set_advantage(groups[-1][-1], math.inf)
        with pytest.raises(NotFinite, match="loss is not finite"):
            updates(learner, groups, pytest.fail)
        learner.save_state(tmp_path)
        train(learner, [1])
        assert torch.equal(flat(learner), flat(trained(tied, layout, (0, 1))))


def test_before_change_may_use_the_learner_or_call_the_update_off(ranks, tied):
    groups = random_trees(0, FIVE_PROMPTS)
    with ranks(4):
        learner, expected = (trained(tied, {"shard": 2, "sequence": 2}, steps) for steps in ((), (0,)))
        start, logprobs = flat(learner), learner.logprobs(groups, 1.0)

        def look():
            next(learner.weights("merged"))
            assert torch.equal(flat(learner), start) and learner.logprobs(groups, 1.0) == logprobs

        with pytest.raises(ZeroDivisionError):
            updates(learner, groups, lambda: 1 / 0)
        updates(learner, groups, look)
        assert torch.equal(flat(learner), flat(expected))


def test_one_ranks_full_disk_is_everyones_error(ranks, tied, tmp_path):
    with ranks(2):
        learner = trained(tied, {"shard": 2})
        on_every_rank(learner, fill_the_last_ranks_disk)
        with pytest.raises(OSError, match="No space left"):
            learner.save_state(tmp_path / "first")
        learner.save_state(tmp_path / "second")


def test_one_ranks_diverged_generator_is_everyones_error(ranks, tied):
    with ranks(2):
        learner = learner_of(tied, {"replicas": 2})
        generator = learner.shared_generator()
        on_every_rank(learner, spoil_the_last_ranks_weights)
        with pytest.raises(Diverged, match=r"not finite.*on rank 1"):
            generate(generator, REQUESTS)
        assert len(generate(generator, REQUESTS[:1])) == 1


def test_a_signal_waits_for_the_end_of_the_command(ranks, tied):
    with ranks(2), interrupts.caught():
        learner = trained(tied, {"shard": 2})
        with pytest.raises(interrupts.Interrupted):
            on_every_rank(learner, signal_rank_zero)
        train(learner, [1])


def test_any_other_error_ends_its_rank(ranks, followers, tied):
    with ranks(2):
        learner = trained(tied, {"shard": 2})
        with pytest.raises(RuntimeError):
            on_every_rank(learner, fail_on_rank, 1)
        process, _ = followers.followers[1]
        process.join(60)
        assert process.exitcode == 1
        with pytest.raises(TandemError, match="cannot be reached"):
            train(learner, [1])


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_training_ignores_the_callers_gradient_mode(ranks, tied, context):
    with ranks(2):
        for layout in ({"shard": 2}, None):
            with context():
                learner = trained(tied, layout, (0, 1))
            assert torch.equal(flat(learner), flat(trained(tied, layout, (0, 1))))


def test_a_model_that_cannot_learn_is_refused(tied):
    with torch.inference_mode():
        made_for_inference = tiny_model()
    for model in (made_for_inference, tiny_model().requires_grad_(False)):
        with pytest.raises(InputError, match=r"frozen|inference_mode"):
            learner_of(tied, model=model).begin_training(1)


def test_layouts_that_a_model_cannot_take_are_refused_before_its_weights_load(ranks, tied, tmp_path, monkeypatch):
    bloom = save_tiny_model(tmp_path / "bloom", "bloom")
    encoder = save_tiny_model(tmp_path / "bert", "bert")
    with ranks(3):
        monkeypatch.setattr(startup, "_divided", pytest.fail)
        for folder, layout, message in [
            (bloom, {"sequence": 3}, r"trainer\.parallel\.sequence.*\(bloom\) runs unpacked"),
            (bloom, {"tensor": 3}, r"trainer\.parallel\.tensor.*\(bloom\) has no tensor-parallel plan"),
            (tied, {"tensor": 3}, "nearest that does is 4"),
            (encoder, {"shard": 3}, "BertLMHeadModel.*must not see"),
        ]:
            with pytest.raises(InputError, match=message):
                learner_of(folder, layout)
        with pytest.raises(InputError, match="only rank 0 was given"):
            learner_of(tied, {"shard": 3}, tiny_model())
        with pytest.raises(InputError, match="cpu_offload"):
            learner_of(tied, {"replicas": 3}, trainer__cpu_offload=True)


def with_a_wrong_plan():
    model = tiny_model("phi3")
    model.tp_plan.update({"model.layers.*.mlp.gate_up_proj": "colwise", "model.layers.*.mlp.down_proj": "rowwise"})
    return (model,)


def test_a_plan_that_changes_the_answers_is_refused(ranks, tied):
    with ranks(2, with_a_wrong_plan) as models, pytest.raises(InputError, match="log-probabilities changed"):
        learner_of(tied, {"tensor": 2}, *models)


def test_damage_beyond_the_first_layer_is_noticed(ranks, tmp_path):
    file = save_tiny_model(tmp_path) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    weights["model.layers.1.mlp.up_proj.weight"][-1, -1] = math.nan
    save_file(weights, file, {"format": "pt"})
    with ranks(2), pytest.raises(InputError, match="may be damaged"):
        learner_of(tmp_path, {"shard": 2})
