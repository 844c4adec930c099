"""A user's script in miniature: `rank_script.py SCENARIO RANKS`. It needs PyTorch, but no model."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

import psutil
import torch
import torch.distributed as dist

from tandem.errors import InputError, TandemError
from tandem.launch import ranks, watchdog
from tandem.ranks.commands import Mirrored
from tandem.ranks.signing import signed_pickles
from tandem.system import interrupts
from tandem.types import DeviceAssignment

TIMEOUT = 2


class Trap:
    def __reduce__(self):
        return print, (f"unpickled from rank {dist.get_rank()}",)


class Part:
    def total(self):
        value = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(value)
        return int(value)

    def fail(self, how):
        if dist.get_rank() == dist.get_world_size() - 1:
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError("the first cause")
        return self.total()

    def die_soon(self):
        if dist.get_rank() == 1:
            threading.Timer(0.5, os._exit, [7]).start()

    def hang(self, rank):
        if dist.get_rank() == rank:
            time.sleep(600)
        return self.total()

    def work_slowly(self):
        """No collective for longer than the timeout, but no rank waits for another."""
        for _ in range(2 * TIMEOUT):
            time.sleep(0.5)
            time.sleep(0.5)
        return self.total()

    def forge(self):
        """Rank 1 stands for a stranger on its connection: it sends a pickle, but does not know the key."""
        with signed_pickles(b"a guess") if dist.get_rank() else contextlib.nullcontext():
            dist.gather_object(Trap(), [None, None] if dist.get_rank() == 0 else None)

    def hold_the_gil(self):
        if dist.get_rank() == 1:
            ctypes.PyDLL(None).sleep(600)


def session(count, scenario):
    if ranks.is_follower():
        ranks.follow()
        return
    with ranks.Ranks(count, DeviceAssignment(threads=1)) as held:
        if scenario == "unstarted":
            return
        held.start()
        from rank_script import Part  # by a name that followers can import

        part, children = Mirrored(count, Part), psutil.Process().children(recursive=True)
        print("total", part.call(Part.total), flush=True)
        if scenario in ("raises", "killed"):
            part.call(Part.fail, scenario)
        elif scenario == "waiting":
            part.call(Part.die_soon)
            threading.Event().wait()
        elif scenario == "deaf":  # as in NCCL
            watchdog.SECONDS_TO_LEAVE = 1
            signal.pthread_sigmask(signal.SIG_BLOCK, [watchdog.WAKE])
            part.call(Part.die_soon)
            time.sleep(600)
        elif "hangs" in scenario:
            with held._watchdog.deadline(TIMEOUT, "Advice."):  # only now, as a start under load may be slow
                if scenario.startswith("slow"):
                    print("slow", part.call(Part.work_slowly), flush=True)
                    time.sleep(2 * TIMEOUT)  # as in a reward
                part.call(Part.hang, int(scenario[-1]))
        elif scenario == "frozen":
            with held._watchdog.deadline(TIMEOUT, "Advice."):
                children[-1].suspend()
                time.sleep(600)
        elif scenario == "forged":
            part.call(Part.forge)
        elif scenario == "mistake":
            raise InputError("rank 0's own mistake")
        elif scenario == "orphans":
            part.call(Part.hold_the_gil)
            os.kill(os.getpid(), signal.SIGKILL)
        elif scenario == "signals":
            with interrupts.caught():
                try:
                    for child in children:
                        child.send_signal(signal.SIGINT)
                        child.send_signal(signal.SIGUSR1)
                        child.terminate()
                    os.kill(os.getpid(), signal.SIGTERM)
                except interrupts.Interrupted:
                    print("saved", part.call(Part.total))
            sockets = [c for process in (psutil.Process(), *children) for c in process.net_connections()]
            print("listening on", *{c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN})


if __name__ == "__main__":
    try:
        for scenario in sys.argv[1].split(","):
            session(int(sys.argv[2]), scenario)
    except TandemError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
