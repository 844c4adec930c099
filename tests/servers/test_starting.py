"""The checks before a server starts, its command, and its process."""

import os
import signal
import socket
import sys
from contextlib import closing

import psutil
import pytest

import tandem
from tandem.cli import main
from tandem.engine.completion import Stops
from tandem.errors import InputError, TandemError
from tandem.servers.checks import check_generator
from tandem.servers.clients.builtin import BuiltinClient
from tandem.servers.clients.commands import Command, engine_command
from tandem.servers.clients.connection import Connection
from tandem.servers.fleet import Fleet
from tandem.servers.process import LocalServer, ServerProcess
from tandem.servers.replica import Replica
from tandem.system import network
from tandem.types import DeviceAssignment
from tests.launch.processes import are_gone, eventually
from tests.servers.servers import servers_of

# Like an engine: it prints its key, starts a worker, and does not end when asked to.
STUBBORN = (
    "import os, subprocess, sys, time\n"
    "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'], process_group=0)\n"
    "print('key', os.environ['TANDEM_TOKEN'], 'rank', os.environ.get('RANK'))\n"
    "time.sleep(600)\n"
)


def config_with(**overrides):
    return tandem.load_config({"model": {"name": "a/b"}}, {k.replace("__", "."): v for k, v in overrides.items()})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"generator__engine": "vllm"}, r"has no package vllm. vllm==0\.32\.0"),
        ({"generator__engine": "sglang", "generator__python": "/no/such/python"}, "generator.python: cannot run"),
        ({"generator__urls": ["127.0.0.1:8000"]}, "not a server's URL"),
        ({"generator__urls": ["http://127.0.0.1:port"]}, "not a server's URL"),
        ({"generator__urls": ["http://127.0.0.1:8000/v1/"]}, "ends in /v1"),
        ({"generator__urls": ["http://127.0.0.1:1", "http://127.0.0.1:1/"]}, "twice"),
        ({"generator__urls": ["http://me:hunter2@127.0.0.1"]}, "^(?!.*hunter2).*no credentials"),
        ({"generator__urls": ["http://192.0.2.1:8000"]}, "needs a token"),  # only parsed
        ({"generator__args": ["--x"]}, "generator.args"),
        ({"generator__engine": "sglang", "generator__weight_sync": "http"}, "only the built-in"),
        ({"generator__engine": "vllm", "rollout__temperature": 0.7, "rollout__top_k": 5}, "rollout.top_k: vLLM"),
        ({"generator__engine": "vllm", "rollout__temperature": 0.7, "rollout__min_p": 0.1}, "rollout.min_p: vLLM"),
        ({"generator__engine": "vllm", "rollout__temperature": 2.5}, "rollout.temperature: .* from 0.01 to 2, not 2.5"),
        ({"generator__engine": "vllm", "eval__temperature": 0.001}, "eval.temperature: .* from 0.01 to 2"),
        ({"generator__engine": "sglang", "rollout__repetition_penalty": 1.1}, "rollout.repetition_penalty: SGLang"),
    ],
)
def test_mistakes(monkeypatch, overrides, message):
    monkeypatch.delenv("TANDEM_TOKEN", raising=False)
    with pytest.raises(InputError, match=message):
        check_generator(config_with(**overrides))


def test_an_engine_that_fails_on_import_is_never_imported(tmp_path, monkeypatch):
    config = config_with(generator__engine="vllm")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(InputError, match="has no package vllm"):
        check_generator(config)
    trace = tmp_path / "imported"
    (tmp_path / "vllm.py").write_text(f"open({str(trace)!r}, 'w').close()\nraise ImportError")
    check_generator(config)
    assert not trace.exists()


def test_serve_refuses_an_open_address_without_a_token_and_a_port_in_use(project, monkeypatch, capsys):
    monkeypatch.delenv("TANDEM_TOKEN", raising=False)
    with network.listen(network.LOOPBACK) as taken:
        port = str(taken.getsockname()[1])
        for host, message in (("0.0.0.0", "TANDEM_TOKEN"), ("", "TANDEM_TOKEN"), ("127.0.0.1", "cannot listen")):
            assert main(["serve", str(project), "--port", port, f"--host={host}"]) == 2
            assert message in capsys.readouterr().err


def test_serve_warns_of_a_name_that_resolves_to_loopback(project, monkeypatch, capsys):
    monkeypatch.setattr(network, "is_loopback", lambda host: True)
    assert main(["serve", str(project), "--port=0", "--host=node0", "--model.name=/absent"]) == 2
    assert "--host node0 resolves to loopback here" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", {"--enable-sleep-mode", "--gpu-memory-utilization=0.3", "--logprobs-mode=processed_logprobs"}),
        ("sglang", {"--enable-memory-saver", "--mem-fraction-static=0.3", "--sleep-on-idle"}),
    ],
)
def test_the_command_on_shared_gpus(engine, flags, monkeypatch):
    monkeypatch.setenv("no_proxy", "intranet")
    settings = {"generator__parallel__tensor": 2, "generator__args": ["--mine"], "rollout__temperature": 0.7}
    config = config_with(generator__engine=engine, generator__python="/env/bin/python", **settings)
    command = engine_command(config, DeviceAssignment(("6", "7")), network.LOOPBACK, 1234, sleeps=True)
    assert flags | {"--tensor-parallel-size=2", "--dtype=bfloat16", "--host=127.0.0.1"} < set(command.words)
    assert (command.words[0], command.words[-1]) == ("/env/bin/python", "--mine")
    assert command.variables["CUDA_VISIBLE_DEVICES"] == "6,7"
    assert {"intranet", "127.0.0.1"} < set(command.variables["no_proxy"].split(","))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engine_is_started_on_the_commit_that_the_run_is_pinned_to(engine):
    config = config_with(generator__engine=engine, model__revision="a" * 40)
    assert f"--revision={'a' * 40}" in engine_command(config, DeviceAssignment(), network.LOOPBACK, 1234).words


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_server_leaves_room_only_for_a_trainer_on_its_gpus_and_the_users_fraction_wins(engine):
    def flags(sleeps, **settings):
        config = config_with(generator__engine=engine, **settings)
        words = engine_command(config, DeviceAssignment(("0",)), network.LOOPBACK, 1234, sleeps=sleeps).words
        pairs = [word.partition("=")[::2] for word in words if word.startswith("--")]
        assert len(dict(pairs)) == len(pairs)  # an engine would silently take the last of two
        return set(pairs)

    alone = flags(sleeps=False)
    shared = flags(sleeps=True)
    assert alone < shared
    ((memory_flag, fraction),) = ((name, value) for name, value in shared - alone if value)
    assert 0 < float(fraction) < 0.5
    for sleeps, usual in ((False, alone), (True, shared)):
        assert flags(sleeps, generator__memory_fraction=0.77) - usual == {(memory_flag, "0.77")}


@pytest.mark.parametrize("victim", [None, 0, 1])
def test_a_server_ends_with_all_its_processes(tmp_path, monkeypatch, victim):
    """When it is dismissed, and when its supervisor or its first process is killed."""
    monkeypatch.setenv("RANK", "0")
    log = tmp_path / "log"
    with closing(ServerProcess(Command([sys.executable, "-c", STUBBORN], {}, grace=0.1), "hunter2", log)) as server:
        assert eventually(log.read_text) == "key <token> rank None\n"
        processes = servers_of(os.getpid())
        for process in processes:  # as when a whole job is signalled
            process.send_signal(signal.SIGTERM)
        assert len(processes) == 3 and not psutil.wait_procs(processes[1:], 0.3)[0] and not server.has_ended()
        if victim is not None:
            processes[victim].kill()
            eventually(lambda: server.has_ended() and are_gone(processes))
    eventually(lambda: are_gone(processes))


def test_a_servers_port_is_kept_for_it_and_a_failed_start_shows_the_log(tmp_path):
    def command(port):
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind((network.LOOPBACK, port))
        script = f"import socket; socket.create_server(('127.0.0.1', {port})); exit('no such flag')"
        return Command([sys.executable, "-c", script], {})

    spec = LocalServer(command, "a-token", tmp_path / "log")
    replica = Replica(spec, lambda url: BuiltinClient(Connection(url, "t", 60), Stops(frozenset(), None)))
    with closing(Fleet([replica], 1)) as fleet, pytest.raises(TandemError) as caught:
        fleet.start()
    assert str(caught.value).endswith(
        f"{tmp_path}/log) has ended:\n    no such flag\n    The server ended with status 1."
    )


def test_a_failed_start_shows_a_cause_that_a_long_traceback_follows(tmp_path):
    script = "print('ValueError: no room for the cache', *['in a frame'] * 50, 'RuntimeError: see above', sep='\\n')"
    with closing(ServerProcess(Command([sys.executable, "-c", script], {}), None, tmp_path / "log")) as server:
        server.wait()
        lines = [line.strip() for line in server.log_tail().splitlines()]
    assert lines[:2] == ["ValueError: no room for the cache", "..."] and len(lines) < 20
