"""Whole runs of agents on the real engine: their weights depend on nothing but the config."""

import json
import os
import signal

import pytest

from tandem import InputError
from tandem.cli import main
from tests import support
from tests.support import count_of_a, rollouts, steps, train, weights

pytestmark = pytest.mark.slow

AGENTS = """
import asyncio, os, random, signal
import httpx

DELAYS = random.SystemRandom()

async def over_http(episode, messages, max_tokens):
    key = {"Authorization": f"Bearer {episode.api_key}"}
    async with httpx.AsyncClient(headers=key, timeout=60, verify=False) as client:
        body = {"messages": messages, "max_tokens": max_tokens}
        return (await client.post(f"{episode.base_url}/chat/completions", json=body)).json()["choices"][0]["message"]

async def play(episode):
    async def chat(messages):
        await asyncio.sleep(DELAYS.random() * float(os.environ.get("AGENT_DELAY", 0)))
        if os.environ.get("AGENT_HTTP"):
            return await over_http(episode, messages, 5)
        return await episode.chat(messages, max_tokens=5)

    messages = [*episode.messages, await chat(episode.messages)]
    if os.environ.get("AGENT_DIES_AFTER") and os.path.exists(os.environ["AGENT_DIES_AFTER"]):
        os.kill(os.getpid(), signal.SIGKILL)
    replies = await asyncio.gather(*(chat([*messages, {"role": "user", "content": text}]) for text in ("so?", "and?")))
    return float(sum(map(ord, replies[0]["content"] + 2 * replies[1]["content"])) % 5)

async def linear(episode):
    messages = list(episode.messages)
    for turn in range(4):
        messages += [await episode.chat(messages, max_tokens=20), {"role": "user", "content": f"turn {turn}"}]
"""
SETTINGS = {"rollout__max_new_tokens": 60, "rollout__prompts_per_step": 2, "run__checkpoint_every": 1}
LAG = {"rollout__max_lag": 1, "algorithm__beta": 0.1, "lora__rank": 2}


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    """A function that trains with an agent, and the weights that it gives by default."""
    project = support.write_project(tmp_path_factory.mktemp("agents"))
    project.with_name("agents.py").write_text(AGENTS)

    def run(name, agent="play", **settings):
        usual = {"rollout__agent": f"{project.parent}/agents.py:{agent}", "generator__placement": "shared"}
        return train(project, name, **SETTINGS | LAG | usual | settings)

    run.project, run.baseline = project, run("baseline")
    return run


def test_an_agent_that_asks_once_is_a_single_turn_run(project):
    async def once(episode):
        await episode.chat(episode.messages)

    def reward(completions, **_):
        return count_of_a([each if isinstance(each, str) else each[0]["content"] for each in completions])

    single, played = (
        train(project, f"{n}", python={"rewards": reward, "agent": a}) for n, a in enumerate([None, once])
    )
    assert weights(played) == weights(single) != (project.parent / "tiny/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("variables", "settings"),
    [
        ({"AGENT_DELAY": "0.02"}, {"generator__cache_gb": 2**-14, "rollout__max_concurrent_episodes": 3}),
        ({"AGENT_DELAY": "0.02", "AGENT_HTTP": "1"}, {}),
        ({"AGENT_DELAY": "0.02"}, {"generator__placement": "separate"}),
        ({"AGENT_HTTP": "1"}, {"generator__placement": "separate", "generator__parallel__replicas": 2}),
    ],
    ids=["delays", "http", "one server", "two servers"],
)
def test_weights_do_not_depend_on_timing_or_on_the_way_to_the_model(agents, monkeypatch, request, variables, settings):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert weights(agents(request.node.callspec.id, **settings)) == weights(agents.baseline)
    first, *_, last = steps(agents.baseline)
    assert (first["logprob_gap/max"], first["episodes/fork_rate"]) == (0.0, 1) and last["kl"] > 0


def test_episodes_train_on_two_shards_and_are_evaluated(agents):
    result = agents("shards", trainer__parallel__shard=2, data__eval=agents.project.parent / "rows.jsonl", run__steps=1)
    assert rollouts(result, 1) == rollouts(agents.baseline, 1) and steps(result)[0]["logprob_gap/max"] == 0.0
    assert steps(result)[0]["grad_norm"] == pytest.approx(steps(agents.baseline)[0]["grad_norm"], rel=1e-5)
    assert result.metrics[-1]["eval/episodes/turns"] == 3


def test_a_run_that_is_killed_in_mid_episode_resumes_to_the_same_weights(agents):
    checkpoint = agents.project.parent / "killed/checkpoints/step-000001"
    if not (child := os.fork()):
        try:
            os.environ["AGENT_DIES_AFTER"] = str(checkpoint)
            agents("killed")
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    (batch,) = json.loads((checkpoint / "state.json").read_text())["batches"]
    assert len(batch["groups"][0]["samples"][0]["spans"]) > 1
    with pytest.raises(InputError, match=r"rollout\.agent"):
        agents("killed", agent="linear")
    assert weights(agents("killed")) == weights(agents.baseline)


def test_each_token_of_a_linear_episode_enters_the_engine_once(agents):
    settings = {"rollout__max_new_tokens": 300, "rollout__max_lag": 0, "algorithm__beta": 0.0, "run__steps": 1}
    flat = {"rewards": lambda completions, **_: [0.0] * len(completions)}  # so training runs only the first sample
    result = agents("linear", "linear", python=flat, **settings)
    lines = rollouts(result, 1)
    sequences = [tuple(line["prompt_ids"] + line["completion_ids"][:-1]) for line in lines]
    distinct = {sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)}
    generating = steps(result)[0]["tokens_processed"] - len(sequences[0])
    assert steps(result)[0]["episodes/turns"] == 4 and min(map(len, sequences)) > 128
    assert (
        len(distinct)
        <= generating
        <= sum(map(len, sequences)) - sum(len(line["prompt_ids"]) - 1 for line in lines[1:4])
    )


def test_check_and_generate_show_whole_episodes_with_the_trained_tokens_marked(agents, capsys):
    flags = [
        str(agents.project),
        f"--rollout.agent={agents.project.parent}/agents.py:play",
        "--rollout.max_new_tokens=60",
    ]
    for command in (["check", *flags], ["generate", *flags, "--prompt=1 + 1 = ?"]):
        assert main(command) == 0
        out = capsys.readouterr().out
        assert "<s>user:so?</s><s>assistant:⟦" in out and "[fork" in out
