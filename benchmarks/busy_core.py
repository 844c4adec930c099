"""The CPU time of a small step when its two threads have to share one core, against one thread. Needs Linux.

That is what happens when other programs keep the other cores busy. A thread that waits by spinning then holds up the
very thread that it is waiting for.
"""

import argparse
import os
from pathlib import Path
from time import process_time

from harness import MODEL, Work, in_fresh_process, machine, run_tandem
from step_time import GROUP_SIZE, WARM_UP, varied

NEW_TOKENS = 64
started: list[float] = []


def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    """It is called once in each step, so a whole step lies between two calls."""
    core = min(os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():  # not before, or OpenMP would see that there is only one core
        os.sched_setaffinity(int(thread.name), {core})
    started.append(process_time())
    return varied(completion_ids)


def measure(model: str, threads: int) -> float:
    import tandem  # noqa: F401, I001  # before torch, as in `tandem train`
    import torch

    torch.set_num_threads(threads)
    run_tandem(Work(model, WARM_UP, reward, 3, 1, GROUP_SIZE, NEW_TOKENS, 1e-6))
    return started[2] - started[1]  # the first update may have to compile its kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    print(machine(), end="\n\n")
    one, two = (in_fresh_process(measure, model, threads) for threads in (1, 2))
    print(f"CPU seconds with one thread {one:.1f}, and with two on one core {two:.1f}: {two / one:.2f}x")


if __name__ == "__main__":
    main()
