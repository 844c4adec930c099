"""Confines this process, and then does one job: runs a program, serves a solution, or checks one."""

import marshal
import os
import random
import signal
import site
import sys
from collections.abc import Callable
from typing import Any

from tandem.system.confined.restrictions import confine


def main(job_descriptor: int) -> None:
    """Do the job that the file with this descriptor describes."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process of a job, and that is no failed test
    with os.fdopen(job_descriptor, "rb") as file:
        role, arguments, parent, packages, cpu_seconds, memory_mb = marshal.load(file)
    work = _load(role)
    sys.path[:] = packages
    sys.argv[:] = ["program.py"]
    os.environ.pop("LD_LIBRARY_PATH", None)
    site.setquit()
    random.seed(0)
    # A solution's `if __name__ == "__main__"` is not for the tests to run.
    name = "solution" if role == "solution" else "__main__"
    module = sys.modules[name] = type(sys)(name)
    confine(parent, packages, cpu_seconds, memory_mb)
    work(vars(module), *arguments)


def _load(role: str) -> Callable[..., None]:
    """Import what the role needs, while Tandem's own files can still be read."""
    if role == "program":
        return _run_program
    sys.set_int_max_str_digits(0)  # integers cross the channel as text
    if role == "checker":
        from tandem.system.confined.checker import check

        return check
    from tandem.system.confined.remote import OPERATIONS, Channel

    def serve(namespace: dict[str, Any], descriptor: int, sources: list[str]) -> None:
        for source in sources:
            exec(source, namespace)
        channel = Channel(descriptor, OPERATIONS)
        channel.send("ready", [list(namespace), namespace.get])
        channel.receive()

    return serve


def _run_program(namespace: dict[str, Any], code: str) -> None:
    sys.path.insert(0, "")
    try:
        exec(compile(code, "<program>", "exec"), namespace)
    except Exception as error:
        import linecache
        import traceback

        linecache.cache["<program>"] = (len(code), None, code.splitlines(keepends=True), "<program>")
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)
