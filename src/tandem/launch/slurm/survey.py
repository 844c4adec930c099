"""Finds the hardware, the address and some free ports of each node. As a script, it reports on its own."""

import ipaddress
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from tandem.errors import TandemError
from tandem.launch.hardware import Hardware, this_machine
from tandem.launch.slurm.commands import JobStep, show

MARK = "tandem-survey "  # a site's prolog may print too


@dataclass(frozen=True)
class Node:
    """One node of the job, with some ports that were free on it."""

    name: str
    address: str
    ports: list[int]
    hardware: Hardware


def survey(names: list[str], ports: int) -> list[Node]:
    """Ask each node about itself. They come back in the order in which srun numbers them."""
    hosts = {name: show("node", name).get("NodeAddr", name) for name in names}
    command = [sys.executable, "-m", __name__, str(ports), json.dumps(hosts)]
    printed = (
        JobStep("survey", names, command, output=subprocess.PIPE).process.communicate()[0].decode(errors="replace")
    )
    reports = [json.loads(line.removeprefix(MARK)) for line in printed.splitlines() if line.startswith(MARK)]
    if silent := sorted(set(names) - {report["name"] for report in reports}):
        raise TandemError(f"Tandem did not start on {', '.join(silent)}. Every node needs {sys.executable}.")
    return [
        Node(
            report["name"],
            best_address(hosts[report["name"]], [other["addresses"].get(report["name"]) for other in reports]),
            report["ports"],
            Hardware(tuple(report["gpus"]), report["cores"], None),
        )
        for report in sorted(reports, key=lambda report: report["index"])
    ]


def best_address(host: str, answers: list[str | None]) -> str:
    """Choose among the nodes' answers for a host's address. A node often resolves its own name to loopback."""
    found = sorted(filter(None, answers), key=lambda address: ipaddress.ip_address(address).is_loopback)
    if not found:
        raise TandemError(f"No node of the job can resolve {host}, which Slurm gives as a node's address.")
    return found[0]


def _report(port_count: int, hosts: dict[str, str]) -> None:
    name = os.environ["SLURMD_NODENAME"]
    hardware = this_machine()
    addresses = {}
    for node, host in hosts.items():
        with suppress(OSError):
            addresses[node] = min(socket.getaddrinfo(host, None), key=lambda answer: answer[0])[4][0]  # IPv4 first
    with ExitStack() as held:
        sockets = [held.enter_context(socket.socket()) for _ in range(port_count)]
        for unused in sockets:
            unused.bind(("", 0))
        ports = [unused.getsockname()[1] for unused in sockets]
    facts = {"gpus": hardware.gpus, "cores": hardware.cores, "addresses": addresses, "ports": ports}
    print(MARK + json.dumps({"name": name, "index": int(os.environ["SLURM_PROCID"]), **facts}))


if __name__ == "__main__":
    _report(int(sys.argv[1]), json.loads(sys.argv[2]))
