"""Separate hosts on one machine: network namespaces on a bridge that leads nowhere else. It needs root.

Each has its own name and Debian's hosts file, in which that name is 127.0.1.1. As a script, with the arguments
`PID MODULE ...`, it runs a module on the host of that process, so that a fork of tests/preloaded.py can move there.
"""

import ctypes
import functools
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

SUBNET = "192.0.2"  # reserved for documentation
DEBIAN_HOSTS = "127.0.0.1 localhost\n127.0.1.1 {name}\n::1 localhost ip6-localhost ip6-loopback\n"
SHORT_WAIT = "TANDEM_TEST_SHORT_WAIT"  # names a constant of seconds that the script sets to 1
UNSHARE = ["unshare", "--net", "--uts", "--mount"]


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    pid: int  # of the process that keeps its namespaces

    @property
    def enter(self):
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]

    @property
    def python(self):
        """Takes the place of `python -m`."""
        return [sys.executable, __file__, self.pid]

    def run(self, *command):
        subprocess.run([*self.enter, *map(str, command)], check=True)


@functools.cache
def are_possible():
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "nsenter", "unshare"))):
        return False
    trial = "ip link add bridge0 type bridge && ip link add a0 type veth peer name b0"
    return subprocess.run([*UNSHARE, "sh", "-c", trial], capture_output=True).returncode == 0


@contextmanager
def network_of(*names):
    """Yields a `Host` for each name. The others' names are in each hosts file too, in the place of a name server."""
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        switch = Host("switch", "", undo.enter_context(_namespaces()))
        switch.run("ip", "link", "add", "bridge0", "up", "type", "bridge")
        hosts = [Host(name, f"{SUBNET}.{n}", undo.enter_context(_namespaces())) for n, name in enumerate(names, 1)]
        for host in hosts:
            others = "".join(f"{other.address} {other.name}\n" for other in hosts if other is not host)
            (folder / host.name).write_text(DEBIAN_HOSTS.format(name=host.name) + others)
            host.run("mount", "--bind", folder / host.name, "/etc/hosts")
            if Path("/etc/resolv.conf").exists():
                host.run("mount", "--bind", os.devnull, "/etc/resolv.conf")
            host.run("hostname", host.name)
            port = f"to-{host.name}"
            switch.run("ip", "link", "add", port, "type", "veth", "peer", "name", "net0", "netns", host.pid)
            switch.run("ip", "link", "set", port, "master", "bridge0", "up")
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "net0")
            for interface in ("lo", "net0"):
                host.run("ip", "link", "set", interface, "up")
        yield hosts


@contextmanager
def _namespaces():
    """They end with their last process, so a test that is killed leaves none behind."""
    command = [*UNSHARE, "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        assert keeper.stdout.readline(), "namespaces need root"
        try:
            yield keeper.pid
        finally:
            keeper.kill()


def _move_to(pid):
    folder = Path.cwd()
    for kind in ("net", "uts", "mnt"):
        with Path(f"/proc/{pid}/ns/{kind}").open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, kind
    os.chdir(folder)


if __name__ == "__main__":
    _move_to(sys.argv[1])
    if constant := os.environ.get(SHORT_WAIT):
        mock.patch(constant, 1).start()
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
