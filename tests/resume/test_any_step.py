"""`tandem export --step`, `tandem fork` and `tandem replay`, against runs that really ended at that step."""

import json
import random
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import tandem
from tandem.cli import main
from tandem.run.checksums import checksums
from tests.resume.compare import differences
from tests.resume.test_resume import train_until
from tests.support import count_of_a, rollouts, save_tiny_model, slow, steps, train, weights

LAG = {"generator__placement": "shared", "rollout__max_lag": 2}
KL = {"algorithm__beta": 0.1}
UPDATES = {"algorithm__iterations": 2, "algorithm__updates_per_batch": 2}
EPISODES = {"rollout__agent": "play.py:play", "rollout__max_new_tokens": 64, "rewards": []}
PLATEAU = {"optimizer__schedule": "reduce_lr_on_plateau", "optimizer__schedule_args": {"patience": 0, "factor": 0.5}}
EVALUATED = {"data__eval": "rows.jsonl", "run__eval_every": 1}
PLAY = """
async def play(episode):
    messages = list(episode.messages)
    first = await episode.chat(messages, max_tokens=6)
    episode.reward(float(first["content"].count("a")))
    if (kind := sum(first["content"].encode()) % 12) == 1:
        raise ValueError("it fails")
    first = first if kind % 2 else {"role": "assistant", "content": "rewritten"}
    second = await episode.chat([*messages, first, {"role": "user", "content": "sure?"}], max_tokens=6)
    return float(len(set(second["content"])))
"""


def tandem_(*words):
    return main(list(map(str, words)))


@pytest.fixture(autouse=True)
def _in_the_project(project, monkeypatch):
    monkeypatch.chdir(project.parent)
    project.with_name("play.py").write_text(PLAY)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(LAG | KL | UPDATES | {"lora__rank": 2}, id="lora-kl-lag-updates"),
        pytest.param(
            LAG | EPISODES | {"algorithm__advantage": "turn", "teacher__name": "other"}, id="episodes-teacher"
        ),
        slow(
            {
                "algorithm__mask_truncated_completions": True,
                "rollout__resample_rounds": 1,
                "rollout__max_new_tokens": 40,
            }
        ),
        slow(KL | {"algorithm__sync_ref_model": True, "algorithm__ref_model_sync_steps": 1}),
        slow(PLATEAU | EVALUATED),
        slow(LAG | KL | {"trainer__parallel__shard": 2}),
    ],
)
def test_an_export_and_a_fork_have_the_bytes_of_real_runs(project, settings):
    save_tiny_model(project.with_name("other"), seed=1)
    settings = {"run__steps": 4, "run__keep_checkpoints": 1, **settings}
    whole = train(project, **settings)
    short = train(project, "short", **settings | {"run__steps": 3})
    assert weights(short) != weights(whole)
    before = checksums(whole.run_dir)

    assert tandem_("export", "run", "three", "--step", 3) == 0
    assert checksums(project.with_name("three")) == checksums(short.model_dir)
    assert tandem_("fork", "run", "fork", "--step", 2) == 0
    assert checksums(whole.run_dir) == before
    assert len(steps(tandem.train("fork/config.toml"))) == 4
    assert differences(whole.run_dir, project.with_name("fork")) == []


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 2, 3, 4])
def test_a_fork_under_lag_finds_the_batches_ahead_wherever_they_are(project, step):
    whole = train(project, "whole", run__steps=6, **LAG)
    train(project, run__steps=4, run__checkpoint_every=2, **LAG)
    assert tandem_("fork", "run", "fork", "--step", step, "--run.steps", 6) == 0
    assert weights(tandem.train("fork/config.toml")) == weights(whole)


def test_an_export_needs_no_reward_and_follows_the_changes_that_a_run_accepted(project, capsys):
    def never_repeats(completions, **kwargs):
        return [random.SystemRandom().random() for _ in completions]

    python = {"rewards": never_repeats, "accept_changes": True}
    settings = {"run__keep_checkpoints": 1, "optimizer__schedule": "linear"}
    train(project, python=python, run__steps=2, **settings)
    third = weights(train(project, python=python, run__steps=3, optimizer__lr=0.1, algorithm__beta=0.1, **settings))
    train(project, python=python, run__steps=4, **settings)
    for name in ("rewards.py", "rows.jsonl"):
        project.with_name(name).unlink()
    assert tandem_("export", "run", "three", "--step", 3) == 0
    assert (project.parent / "three/model.safetensors").read_bytes() == third
    assert "Repeating steps 1 to 3, which will take about 0:00:" in capsys.readouterr().err


def test_a_step_that_does_not_repeat_is_named_and_nothing_is_written(project, capsys):
    run = train(project).run_dir

    def refusal(file, old, new):
        text = (run / file).read_text()
        assert old in text
        (run / file).write_text(text.replace(old, new))
        assert tandem_("export", "run", "out", "--step", 2) == tandem_("fork", "run", "out", "--step", 2) == 1
        assert not list(project.parent.glob("*out*"))
        (run / file).write_text(text)
        return capsys.readouterr().err

    assert "Step 2 does not repeat" in refusal("rollouts/step-000002.jsonl", '"advantage": -', '"advantage": ')
    assert "step-000001.jsonl cannot be read" in refusal("rollouts/step-000001.jsonl", '"logprobs"', '"other"')
    # Only the weights show this one: the loss, the gradient and the rate of the step are as they were.
    assert "Step 1 does not repeat: its weights_checksum" in refusal("run.json", '"eps": 1e-08', '"eps": 1e-07')
    shutil.rmtree(run / "rollouts")
    assert tandem_("replay", "run", "--step", 2) == 2
    assert "Step 1 cannot be repeated" in capsys.readouterr().err


def test_replay_gives_each_groups_gradient_as_transformers_does(project, capsys):
    result = train(project, run__steps=1)
    capsys.readouterr()
    assert tandem_("replay", "run", "--step", 1, "--json") == 0
    groups = json.loads(capsys.readouterr().out)["groups"]
    lines = rollouts(result, 1)
    tokens = sum(len(line["completion_ids"]) for line in lines)
    for group in groups:
        model = AutoModelForCausalLM.from_pretrained("tiny").double()
        own = [line for line in lines if line["group"] == group["group"]]
        for line in own:
            ids = torch.tensor(line["prompt_ids"] + line["completion_ids"])
            logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
            (logprobs[len(line["prompt_ids"]) - 1 :].sum() * line["advantage"] / tokens).backward()
        expected = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
        assert group["grad_norm"] == pytest.approx(float(expected), rel=1e-5)
        assert (group["prompt"], group["rewards"]) == (own[0]["prompt"], [line["reward"] for line in own])
    norms = [group["grad_norm"] for group in groups]
    assert len(norms) == 3 and norms == sorted(norms, reverse=True) and norms[0] > 0


def test_a_fork_with_other_settings_is_a_resume_that_accepted_them(project, capsys):
    train(project, **LAG)
    train_until(1, project, name="resumed", **LAG)
    resumed = train(project, "resumed", python={"accept_changes": True}, optimizer__lr=0.5, **LAG)
    assert tandem_("fork", "run", "fork", "--step", 1, "--lora.rank", 2) == 2
    assert "lora.rank: a fork goes on with the run's weights" in capsys.readouterr().err
    assert tandem_("fork", "run", "fork", "--step", 1, "--optimizer.lr", 0.5) == 0
    assert weights(tandem.train("fork/config.toml")) == weights(resumed)
    with pytest.raises(tandem.InputError, match="would alter"):  # only its first start accepts changes
        tandem.train("fork/config.toml", rewards=count_of_a)
