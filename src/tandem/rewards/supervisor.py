"""The script that starts a worker and outlives it just long enough to clean up.

A worker that is stuck in C code cannot notice that the trainer has gone, so this process watches for it. It forks
while it is still a bare interpreter with one thread. Arguments: the trainer's pid, the request and reply pipes.
"""

import contextlib
import os
import select
import signal
import sys
from multiprocessing.connection import Connection


def main(trainer: int, requests: int, replies: int) -> None:
    # Slurm signals every process of a job, and the trainer still has to save. Unlike SIG_IGN, a handler is not passed
    # on to the programs that a reward starts.
    signal.signal(signal.SIGTERM, lambda *_: None)
    worker = os.fork()
    if worker == 0:
        work(requests, replies)
        return
    os.close(requests)
    os.close(replies)
    # The trainer writes to standard input to end the worker, and its death closes the pipe, unless it has forked.
    while os.getppid() == trainer and not select.select([0], [], [], 1.0)[0]:
        pass
    for kill in (os.kill, os.killpg):  # the group holds whatever the reward started
        with contextlib.suppress(OSError):
            kill(worker, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    os._exit(status if status >= 0 else 128 - status)


def work(request_pipe: int, reply_pipe: int) -> None:
    os.setpgid(0, 0)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(request_pipe, False)
    os.set_inheritable(reply_pipe, False)
    requests, replies = Connection(request_pipe, writable=False), Connection(reply_pipe, readable=False)
    with contextlib.suppress(EOFError, BrokenPipeError):
        sys.path[:], target = requests.recv()
        from tandem.rewards.serve import serve  # found on the trainer's path

        serve(target, requests, replies)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
