"""Whole runs against real server processes. Wherever the samples are made, the weights come out the same."""

import json
import os
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

import tandem
from tandem.servers import fleet, replica
from tandem.servers.clients.builtin import BuiltinClient
from tandem.servers.weights import weights as buckets
from tandem.types import ServersLost
from tests import preloaded
from tests.launch.processes import are_gone, eventually
from tests.servers.servers import as_processes, listeners, servers_of
from tests.support import rollouts, steps, train, weights, write_project

pytestmark = pytest.mark.slow

TOKEN = "a-secret-of-these-tests"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("servers"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def servers(project):
    """Three that the tests share, so none may harm them."""
    with as_processes(project, 3, TOKEN) as found:
        yield found


@pytest.fixture
def own_servers(project, tmp_path):
    """Starts so many servers for this test alone."""
    copy = shutil.copy(project, tmp_path)  # so that their logs are not those of the shared ones
    with ExitStack() as running:
        flags = ["--model.name", project.with_name("tiny")]
        yield lambda count: running.enter_context(as_processes(Path(copy), count, TOKEN, flags))


@pytest.fixture(scope="module")
def expected(project):
    """The weights of runs in one process, by lag."""
    found = {
        lag: weights(train(project, f"alone-{lag}", rollout__max_lag=lag, generator__placement="shared"))
        for lag in (0, 1)
    }
    assert found[0] != found[1]
    return found


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setenv("TANDEM_TOKEN", TOKEN)
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 40_000)  # several, even for a tiny model


def during(monkeypatch, method, version, act):
    """Call `act(url)` once, as the first request of that kind goes out under a weight version."""
    original, done = getattr(BuiltinClient, method), []

    async def hooked(engine, *arguments):
        is_probe = method == "generate" and arguments[0].samples == 1
        if engine.version.number == version and not is_probe and not done:
            done.append(engine.connection.url)
            act(engine.connection.url)
        return await original(engine, *arguments)

    monkeypatch.setattr(BuiltinClient, method, hooked)
    return done


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("transport", ["disk", "broadcast", "http"])
@pytest.mark.parametrize("count", [1, 3])
def test_the_same_bytes_as_in_one_process(project, servers, expected, count, transport, lag):
    """Each run also finds the servers as the run before left them."""
    urls, seen = list(servers)[:count], []

    class Look(tandem.Callback):
        def on_step(self, state, metrics, groups):
            seen.append([path.name for path in project.parent.glob(f"{name}/servers/weights/*")])
            assert all(address.ip == "127.0.0.1" for address in listeners([psutil.Process()]))

    name, options = f"{count}-{transport}-{lag}", {"rollout__max_lag": lag, "python": {"callbacks": [Look()]}}
    result = train(project, name, generator__urls=urls, generator__weight_sync=transport, **options)

    assert weights(result) == expected[lag]
    assert [rollouts(result, step)[0]["weight_version"] for step in (1, 2, 3)] == ([0, 0, 1] if lag else [0, 1, 2])
    assert [(line["logprob_gap/probe"], line["servers"]) for line in steps(result)] == [(0.0, count)] * 3
    assert [len(folders) for folders in seen] == [transport == "disk"] * 3
    assert not list(result.run_dir.glob("servers/weights/*"))
    assert not any(TOKEN.encode() in path.read_bytes() for path in result.run_dir.rglob("*") if path.is_file())


def test_every_server_gets_a_share(project, servers, monkeypatch):
    original, asked = BuiltinClient.generate, []

    async def counted(engine, request):
        asked.extend([engine.connection.url] * (request.samples > 1))
        return await original(engine, request)

    monkeypatch.setattr(BuiltinClient, "generate", counted)
    train(project, "shares", generator__urls=list(servers), rollout__prompts_per_step=6, run__steps=1)
    assert sorted(asked) == sorted(2 * list(servers))


def test_a_trainer_attaches_after_another_was_killed_in_a_broadcast(project, own_servers, expected):
    script = (
        "import os, sys, tandem.cli\n"
        "from tandem.servers.weights import weights\n"
        "weights.BUCKET_BYTES, whole = 40_000, weights.WeightBuckets.buckets\n"
        "def half(self, device):\n"
        "    yield next(whole(self, device))\n"
        "    os.kill(os.getpid(), 9)\n"
        "weights.WeightBuckets.buckets = half\n"
        "tandem.cli.main(sys.argv[1:])\n"
    )
    (url,) = own_servers(1)
    flags = ["--generator.urls", json.dumps([url]), "--generator.weight_sync", "broadcast", "--run.dir", "killed"]
    killed = preloaded.run([sys.executable, "-c", script, "train", project, *flags], cwd=project.parent)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert weights(train(project, "killed", generator__urls=[url], generator__weight_sync="broadcast")) == expected[0]


@pytest.mark.parametrize("method", ["generate", "receive"])
def test_a_frozen_server_is_given_up_long_before_the_deadline(
    project, own_servers, expected, monkeypatch, caplog, method
):
    servers = own_servers(3)
    monkeypatch.setattr(replica, "PING_SECONDS", 3.0)
    frozen = during(monkeypatch, method, 1, lambda url: servers[url].send_signal(signal.SIGSTOP))
    try:
        result = train(project, f"frozen-{method}", generator__urls=list(servers), generator__weight_sync="broadcast")
    finally:
        servers[frozen[0]].send_signal(signal.SIGCONT)
    assert weights(result) == expected[0] and steps(result)[-1]["servers"] == 2
    assert f"{frozen[0]} did not answer /health within 3 s" in caplog.text

    thawed = train(project, f"thawed-{method}", generator__urls=list(servers), generator__weight_sync="broadcast")
    assert weights(thawed) == expected[0] and steps(thawed)[-1]["servers"] == 3


@pytest.mark.parametrize(("method", "lag", "count"), [("generate", 1, 3), ("receive", 0, 2)])
def test_the_work_of_a_killed_server_moves_to_another(project, own_servers, expected, monkeypatch, method, lag, count):
    servers = own_servers(count)
    urls = list(servers)
    killed = during(monkeypatch, method, 1, lambda url: servers[url].kill())
    options = {"generator__weight_sync": "broadcast", "rollout__max_lag": lag}
    result = train(project, f"killed-{method}", generator__urls=urls, **options)
    assert killed and weights(result) == expected[lag] and steps(result)[-1]["servers"] == len(urls) - 1


def test_with_no_server_left_the_run_saves_and_names_it(project, own_servers, expected, monkeypatch):
    monkeypatch.setattr(fleet, "RETURN_SECONDS", 0.5)
    ((url, server),) = own_servers(1).items()
    during(monkeypatch, "generate", 2, lambda _: server.kill())
    with pytest.raises(ServersLost, match=f"No server is left.\nThe server at {url} "):
        train(project, "lost", generator__urls=[url])

    trained = []

    class Count(tandem.Callback):
        def on_step(self, state, metrics, groups):
            trained.append(state.step)

    assert weights(train(project, "lost", python={"callbacks": [Count()]})) == expected[0] and trained == [3]


def test_a_started_server_is_restarted_and_leaves_nothing_behind(project, monkeypatch):
    monkeypatch.delenv("TANDEM_TOKEN")
    processes, tokens = [], set()

    def look(kill):
        found = servers_of(os.getpid())
        processes.extend(found)
        tokens.add(found[-1].environ()["TANDEM_TOKEN"])
        assert {address.ip for address in listeners(found)} == {"127.0.0.1"}
        assert not any(token in word for token in tokens for process in found for word in process.cmdline())
        if kill:
            found[-1].kill()

    during(monkeypatch, "generate", 1, lambda url: look(kill=True))
    during(monkeypatch, "end_update", 3, lambda url: look(kill=False))
    settings = {"rollout__max_lag": 1, "algorithm__iterations": 2}
    result = train(project, "started", generator__placement="separate", **settings)

    assert weights(result) == weights(train(project, "not-started", generator__placement="shared", **settings))
    assert len(set(processes)) == 4 and are_gone(processes)
    assert (result.run_dir / "servers/server-0.log").read_text().count("Ready.") == 2
    (token,) = tokens
    assert not any(token.encode() in path.read_bytes() for path in result.run_dir.rglob("*") if path.is_file())


def test_no_server_outlives_a_killed_trainer(project):
    flags = ["--generator.placement", "separate", "--run.steps", "100000", "--run.dir", "orphan"]
    command = [sys.executable, "-m", "tandem", "train", project, *flags]
    log = project.with_name("orphan.log")
    first_step = project.parent / "orphan/rollouts/step-000001.jsonl"
    with preloaded.start(command, log, cwd=project.parent) as trainer:  # which ends in SIGKILL
        eventually(lambda: first_step.exists() or not trainer.is_alive(), 300)
        assert trainer.is_alive(), log.read_text()
        processes = servers_of(trainer.pid)
    assert len(processes) == 2
    eventually(lambda: are_gone(processes))
