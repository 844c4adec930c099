"""Runs a model's Python code where it can do no harm. Each program is a new interpreter that confines itself.

The kernel enforces what `confined/restrictions.py` says. This module watches the limits that the kernel has none for.
"""

import marshal
import math
import os
import select
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from tandem.errors import InputError

MOST_THREADS = 64
MOST_FILES = 1000
MOST_DISK = 64 * 2**20
POLL_SECONDS = 0.02
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
START = "import sys; sys.path.append(sys.argv[1]); import tandem.system.confined.entry as e; e.main(int(sys.argv[2]))"
VARIABLES = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "OMP_NUM_THREADS": "1",  # more threads, and more arenas, would use up the address space
    "MALLOC_ARENA_MAX": "1",
}

_slots = threading.BoundedSemaphore(CORES)


@dataclass(frozen=True)
class ProgramResult:
    """What a program wrote, and how it ended."""

    stdout: str
    stderr: str
    exit_code: int  # negative for a signal, such as the -9 of a program that was stopped at a limit
    timed_out: bool


def run_python(code: str, stdin: str = "", time_limit: float = 5, memory_mb: int = 1024) -> ProgramResult:
    """Run Python source in the sandbox, and wait for it. Any thread may call this.

    `time_limit` is the seconds that it may compute or sleep. Waiting for a busy machine does not count.
    """
    check_sandbox()
    return _run([("program", [code], ())], stdin, time_limit, memory_mb)


def run_tests(
    sources: Sequence[str],
    tests: str,
    helpers: str = "",
    entry_point: str = "",
    time_limit: float = 5,
    memory_mb: int = 1024,
) -> ProgramResult:
    """Run a solution's sources in one sandboxed process, and its tests in another. The exit code is 0 if they pass.

    `helpers` is source that runs before the tests, and `entry_point` the name of the function under test.
    """
    check_sandbox()
    ends = [end.detach() for end in socket.socketpair()]
    checker = ("checker", [ends[0], helpers, tests, entry_point], ends[:1])
    return _run([checker, ("solution", [ends[1], list(sources)], ends[1:])], "", time_limit, memory_mb)


@cache
def check_sandbox() -> None:
    """Raise InputError if this machine cannot confine a program."""
    result = _run([("program", ["pass"], ())], "", 60, 1024) if sys.platform == "linux" else None
    if result is None or result.exit_code:
        cause = result.stderr.strip().rpartition("\n")[2] if result else "this is not Linux"
        raise InputError(
            f"The model's code cannot be isolated on this machine ({cause}), so Tandem does not run it. The sandbox "
            "needs Linux 5.13 or later with Landlock enabled, and the system package libseccomp2. Use such a machine, "
            "or have a reward or a tool of your own send the code to a sandbox service."
        )


def _run(
    jobs: list[tuple[str, list[Any], Sequence[int]]], stdin: str, time_limit: float, memory_mb: int
) -> ProgramResult:
    """Start a process for each role, with its arguments and descriptors, and return the result of the first."""
    with _slots, ExitStack() as stack, ExitStack() as passed:
        for descriptor in (descriptor for _, _, descriptors in jobs for descriptor in descriptors):
            passed.callback(os.close, descriptor)
        if not (0 < time_limit < math.inf and 0 < memory_mb < math.inf):
            raise InputError(f"`time_limit` and `memory_mb` must be above 0, not {time_limit} and {memory_mb}.")
        folder = stack.enter_context(_empty_folder())
        # Python itself may need LD_LIBRARY_PATH to start. The program does not see it.
        variables = VARIABLES | {name: os.environ[name] for name in {"LD_LIBRARY_PATH"} & os.environ.keys()}
        limits = (os.getpid(), _packages(), math.ceil(time_limit) + 1, int(memory_mb))
        started = []
        for role, arguments, descriptors in jobs:
            contents = (marshal.dumps((role, arguments, *limits)), stdin.encode(errors="replace"), b"", b"")
            job, given, stdout, stderr = (stack.enter_context(_file_with(content)) for content in contents)
            process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-c", START, str(Path(__file__).parents[2]), str(job.fileno())],
                stdin=given,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[job.fileno(), *descriptors],
                cwd=folder,
                env=variables | {"HOME": folder, "TMPDIR": folder},
                start_new_session=True,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            started.append((process, stdout, stderr))
        passed.close()  # so that each process notices when the other ends
        exceeded = _watch([process.pid for process, _, _ in started], folder, time_limit)
        process, stdout, stderr = started[0]
        process.kill()
        exit_code = process.wait()
        note = f"\nThe program was stopped at its limit on {exceeded}.\n" if exceeded else ""
        return ProgramResult(_read(stdout), _read(stderr) + note, -9 if exceeded else exit_code, exceeded == "time")


def _watch(pids: list[int], folder: str, time_limit: float) -> str | None:
    """Wait until the first process ends or a limit is exceeded, and return the name of that limit."""
    asleep = 0.0
    computed = 0.0
    ending = os.pidfd_open(pids[0])
    poll = select.poll()
    poll.register(ending, select.POLLIN)
    try:
        while True:
            has_ended = poll.poll(1000 * POLL_SECONDS)
            before = computed
            ticks = (int(field) for pid in pids for field in _status(Path(f"/proc/{pid}"))[11:13])
            computed = sum(ticks) / os.sysconf("SC_CLK_TCK")
            threads = [thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir()]
            if len(threads) > MOST_THREADS:
                return "threads"
            # A thread that waits for a core or a disk has the state R or D, and is not to blame for that.
            if not has_ended and computed == before and not any(_status(one)[:1] in (["R"], ["D"]) for one in threads):
                asleep += POLL_SECONDS
            if computed + asleep > time_limit:
                return "time"
            if _is_overfull(folder):
                return "files"
            if has_ended:
                return None
    finally:
        os.close(ending)


def _status(entry: Path) -> list[str]:
    """Read the fields of a process or a thread that follow its name, as in proc_pid_stat(5)."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return (entry / "stat").read_text().rpartition(")")[2].split()
    return []


def _is_overfull(folder: str) -> bool:
    sizes: list[int] = []
    folders = [folder]
    while folders and len(sizes) <= MOST_FILES:
        try:
            for entry in list(os.scandir(folders.pop())):
                sizes.append(entry.stat().st_size)
                folders += [entry.path] * entry.is_dir()
        except (FileNotFoundError, NotADirectoryError):  # the program has just removed it
            continue
        except OSError:  # it is unreadable or too deep, and so could hide anything
            return True
    return len(sizes) > MOST_FILES or sum(sizes) > MOST_DISK


def _packages() -> list[str]:
    """List the folders of the standard library and the installed packages. The user's project is not among them."""
    library = sysconfig.get_path("stdlib")
    installed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    # Conda keeps the C libraries of its packages in the folder above.
    return [library, str(Path(library, "lib-dynload")), *installed, str(Path(library).parent)]


@contextmanager
def _empty_folder() -> Iterator[str]:
    folder = tempfile.mkdtemp(prefix="tandem-sandbox-")
    try:
        yield folder
    finally:
        try:
            Path(folder).rmdir()
        except OSError:  # unlike shutil.rmtree, these reach any depth
            subprocess.run(["chmod", "-R", "u+rwx", folder], check=False)
            subprocess.run(["rm", "-rf", folder], check=False)


@contextmanager
def _file_with(content: bytes) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
