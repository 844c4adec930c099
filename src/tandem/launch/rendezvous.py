"""Connects rank 0 to the ranks that the user's launcher started, and checks their machines."""

import json
import queue
import secrets
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from tandem.errors import InputError, TandemError
from tandem.launch import preflight
from tandem.launch.control import ControlListener, ControlSocket, Message
from tandem.launch.launcher import Launcher
from tandem.launch.watchdog import Watchdog
from tandem.system.network import LOOPBACK


def meet_ranks(
    launcher: Launcher, watchdog: Watchdog, timeout: float, *, check: bool, shared_folder: Path | None
) -> Any:
    """Give the watchdog a control socket from each of the launcher's ranks. Returns the store that they share.

    With `check`, and several machines, the first rank of each reports on it and must see the `shared_folder`.
    """
    from tandem.launch import group

    store = group.next_rendezvous(launcher)
    secret = secrets.token_hex()
    one_machine = launcher.local_size == launcher.size
    check = check and not one_machine
    host = LOOPBACK if one_machine else launcher.host
    arrivals: queue.SimpleQueue[tuple[ControlSocket, Message]] = queue.SimpleQueue()
    reports = {f"node 0 ({preflight.hostname()})": preflight.inspect_node(None, gpus_wanted=0)} if check else {}
    with (
        preflight.marker_in(shared_folder) if check and shared_folder else nullcontext() as marker,
        closing(ControlListener(host, secret, lambda *arrival: arrivals.put(arrival))) as listener,
    ):
        store.set("watchdog", json.dumps([host, listener.port, secret]))
        while absent := [str(rank) for rank in range(1, launcher.size) if rank not in watchdog.controls]:
            try:
                control, greeting = arrivals.get(timeout=timeout)
            except queue.Empty:
                raise TandemError(
                    f"Rank {', '.join(absent)} did not arrive within {timeout:g} s (cluster.rank_timeout). Every rank "
                    "must make the same calls to Tandem, in one order."
                ) from None
            node, local_rank = divmod(greeting["rank"], launcher.local_size)
            name = f"node {node} ({greeting['hostname']}, {control.peer_address})"
            if check and local_rank == 0:
                control.send(marker=marker)
                if report := control.receive():
                    reports[name] = preflight.NodeReport(**report)
            else:
                control.send(welcome=True)
            watchdog.add(greeting["rank"], control, name if node else None)
            if greeting["local_size"] != launcher.local_size:
                raise InputError(
                    f"The launcher started {greeting['local_size']} processes on {greeting['hostname']}, and "
                    f"{launcher.local_size} here. Start the same number on every machine."
                )
    if check and (found := preflight.faults(reports)):
        raise preflight.refusal(found)
    return store
