"""Built-in servers for tests: on a thread, which is cheap, or as real processes."""

import sys
import threading
from contextlib import ExitStack, contextmanager

import httpx
import psutil

import tandem
from tandem.servers.serve.app import App
from tandem.servers.serve.worker import ServerWorker
from tandem.system import network
from tests import preloaded
from tests.launch.processes import eventually, is_gone


@contextmanager
def on_a_thread(project, token=None, **overrides):
    """Yields the URL and the worker."""
    app, listener = App(), network.listen(network.LOOPBACK)
    url = f"http://{network.LOOPBACK}:{listener.getsockname()[1]}"
    app.worker = worker = ServerWorker(tandem.load_config(project, overrides))

    def run():
        try:
            worker.run()
        except SystemExit:
            return

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    with app.listening(listener, token):
        try:
            yield url, worker
        finally:
            worker._driver._inbox.put([sys.exit])
            thread.join(10)


@contextmanager
def as_processes(project, count, token, flags=(), seconds=300):
    """Yields each one's `psutil.Process` by its URL."""
    command = [sys.executable, "-m", "tandem", "serve", project, "--port", "0", *flags]
    with ExitStack() as running:
        started = {}
        for index in range(count):
            log = project.with_name(f"serve-{index}.log")
            log.write_text("")
            started[log] = running.enter_context(preloaded.start(command, log, variables={"TANDEM_TOKEN": token}))
        yield {_once_healthy(process, log, seconds): psutil.Process(process.pid) for log, process in started.items()}


def _once_healthy(process, log, seconds):
    def healthy_url():
        assert process.is_alive(), log.read_text()
        url = next((line.split()[-1] for line in log.read_text().splitlines() if line.startswith("Listening")), None)
        try:
            return url and client.get(f"{url}/health").status_code == 200 and url
        except httpx.TransportError:
            return None

    with httpx.Client(trust_env=False, timeout=30) as client:
        return eventually(healthy_url, seconds)


def listeners(processes):
    sockets = (socket for process in processes for socket in process.net_connections("tcp"))
    return [socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN]


def is_server(command):
    return "system/child.py" in command and "tandem.rewards" not in command and "follower" not in command


def servers_of(parent):
    """The processes of the servers that `parent` has started, with their supervisors."""
    supervisors = [
        child
        for child in psutil.Process(parent).children()
        if not is_gone(child.pid) and is_server(" ".join(child.cmdline()))
    ]
    return [process for supervisor in supervisors for process in (supervisor, *supervisor.children(recursive=True))]
