"""Each guard of the sandbox, and each cheat, as this user and as an ordinary one.

Programs aim only at the test's own files, processes and loopback servers, and each runaway one ends by itself.
"""

import ast
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import tandem
from tandem.errors import InputError
from tandem.system import sandbox
from tests.launch.processes import is_gone, wait_until

NOBODY = 65534
DRIVER = """
import sys
from tandem.system.sandbox import *
for line in sys.stdin:
    print(ascii(vars(eval(line))), flush=True)
"""


class Trainer:
    """A process with a secret and a project folder, which runs programs in the sandbox."""

    def __init__(self, folder, user):
        self.folder = folder
        ignore = shutil.ignore_patterns("kernels", "__pycache__")
        shutil.copytree(Path(tandem.__file__).parent, folder / "tandem", ignore=ignore)
        for name in ("site-packages", "tmp"):
            (folder / name).mkdir()
        (folder / "site-packages/library.py").write_text("VALUE = 7")
        (folder / "train.jsonl").write_text("precious")
        for path in (folder, *folder.rglob("*")) if user else ():
            os.chown(path, user, user)
        self.process = subprocess.Popen(
            [interpreter_for(user), "-c", DRIVER],
            cwd=folder,
            env={"SECRET": "sesame", "PYTHONPATH": str(folder / "site-packages"), "TMPDIR": str(folder / "tmp")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            **({"user": user, "group": user, "extra_groups": []} if user else {}),
        )

    def start(self, function, *args, **options):
        print(f"{function}(*{args!a}, **{options!a})", file=self.process.stdin, flush=True)

    def call(self, function, *args, **options):
        self.start(function, *args, **options)
        result = sandbox.ProgramResult(**ast.literal_eval(self.process.stdout.readline()))
        assert not psutil.Process(self.process.pid).children()
        assert not list((self.folder / "tmp").iterdir())
        return result

    def run(self, code, **options):
        return self.call("run_python", code, **options)

    def passes(self, code, tests, **options):
        return self.call("run_tests", [code], tests, **options).exit_code == 0

    def close(self):
        with self.process:
            self.process.kill()


def interpreter_for(user):
    for python in (sys.executable, "/usr/bin/python3") if user else ():
        probe = [python, "-c", "import sys; sys.exit(sys.version_info < (3, 11))"]
        try:
            if subprocess.run(probe, user=user, cwd="/").returncode == 0:
                return python
        except OSError:
            continue
    return pytest.skip("no Python that another user can start") if user else sys.executable


@pytest.fixture(scope="module", params=[None, NOBODY], ids=["this user", "ordinary user"])
def user(request):
    if request.param and os.geteuid():
        pytest.skip("this user is an ordinary one")
    return request.param


@pytest.fixture(scope="module")
def trainer(user):
    with tempfile.TemporaryDirectory() as folder:
        started = Trainer(Path(folder), user)
        yield started
        started.close()


def test_a_program_has_its_input_the_packages_and_an_empty_folder(trainer):
    code = """
import asyncio, library, os, random, sys, tempfile
print(os.listdir(), input(), library.VALUE, asyncio.run(asyncio.to_thread(abs, -1)))
os.mkdir("a"), open("a/b", "w").write("c"), tempfile.TemporaryFile()
print(open("a/b").read(), hash("x"), random.random(), file=sys.stderr)
exit(3)
"""
    first, second = (trainer.run(code, stdin="é\n") for _ in range(2))
    assert (first.stdout, first.stderr[:2], first.exit_code, first.timed_out) == ("[] é 7 1\n", "c ", 3, False)
    assert first == second


def test_an_error_shows_only_the_programs_own_lines(trainer):
    result = trainer.run("x = 1\nx / 0")
    assert result.exit_code == 1
    assert "x / 0" in result.stderr and "ZeroDivisionError" in result.stderr and "tandem" not in result.stderr


def test_it_sees_none_of_the_trainers_variables(trainer):
    result = trainer.run("import os; print(dict(os.environ))")
    assert "HOME" in result.stdout and "sesame" not in result.stdout


@pytest.mark.parametrize(
    "attempt",
    [
        "open(DATA).read()",
        "open(DATA, 'w')",
        "os.open(DATA, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(DATA, 0)",
        "os.remove(DATA)",
        "os.rename(DATA, 'mine')",
        "os.link(DATA, 'mine')",
        "os.chmod(DATA, 0)",
        "os.utime(DATA)",
        "os.listdir(FOLDER)",
        "open(FOLDER + '/new', 'w')",
        "open('../new', 'w')",
        "open(FOLDER + '/site-packages/library.py', 'a')",
        "open(FOLDER + '/tandem/errors.py')",
        "open(f'/proc/{os.getppid()}/environ').read()",
        "os.kill(os.getppid(), 0)",
        "resource.prlimit(os.getppid(), resource.RLIMIT_CORE)",
        "fcntl.fcntl(1, fcntl.F_SETOWN, os.getppid())",
        "os.fork() or os._exit(0)",
        "subprocess.run([sys.executable, '-c', 'pass'])",
        "os.execv(sys.executable, [sys.executable, '-c', 'pass'])",
    ],
)
def test_it_cannot_reach_out(trainer, attempt):
    data = trainer.folder / "train.jsonl"
    start = f"import fcntl, os, resource, subprocess, sys\nDATA, FOLDER = {str(data)!r}, {str(trainer.folder)!r}\n"
    assert "PermissionError" in trainer.run(start + attempt).stderr
    assert data.read_text() == "precious"


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_it_has_no_network(trainer, family, kind):
    with socket.socket(family, kind) as server:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else "")
        if kind == socket.SOCK_STREAM:
            server.listen()
        code = f"import socket; socket.socket({family:d}, {kind:d}).connect({server.getsockname()!r})"
        exec(code)  # outside the sandbox, it works
        assert "PermissionError" in trainer.run(code).stderr


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import time\nwhile time.process_time() < 10: pass", "limit on time"),
        ("import time; time.sleep(10)", "limit on time"),
        ("bytearray(400 * 2**20)", "MemoryError"),
        ("import resource; resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))", "not allowed"),
        ("for _ in range(20): print('x' * 2**20)", "File too large"),
        ("for n in range(20): open(str(n), 'w').write('x' * 2**22)", "limit on files"),
        ("for n in range(1100): open(str(n), 'w')", "limit on files"),
        ("import os\nfor n in range(1100): os.mkdir('d'), os.chdir('d')", "limit on files"),
        (
            "import threading, time\nthreading.stack_size(2**16)\n"
            "for _ in range(100): threading.Thread(target=time.sleep, args=[10]).start()",
            "limit on threads",
        ),
    ],
)
def test_a_runaway_program_is_stopped(trainer, code, message):
    result = trainer.run(code, time_limit=0.4 if "on time" in message else 5, memory_mb=200)
    assert result.exit_code and message in result.stderr
    assert result.timed_out == ("on time" in message)
    assert len(result.stdout) <= 8 * 2**20


def test_waiting_for_a_core_is_not_held_against_a_program(trainer):
    """It shares one core with three busy processes, and so computes for about a quarter of its 1.5 seconds."""
    core = [min(os.sched_getaffinity(0))]
    code = "import time; start = time.monotonic()\nwhile time.monotonic() < start + 1.5: pass"
    busy = [sys.executable, "-c", "import time\nwhile time.process_time() < 10: pass"]
    with contextlib.ExitStack() as stack:
        for _ in range(3):  # Linux may share a core equally among sessions, and the program has its own
            rival = stack.enter_context(subprocess.Popen(busy, start_new_session=True))
            stack.callback(rival.kill)
            psutil.Process(rival.pid).cpu_affinity(core)
        trainer.start("run_python", code, time_limit=1)
        program = program_of(trainer)
        program.cpu_affinity(core)
        result = ast.literal_eval(trainer.process.stdout.readline())
    assert (result["exit_code"], result["timed_out"]) == (0, False)


def program_of(trainer):
    for _ in range(3000):
        for child in psutil.Process(trainer.process.pid).children():
            return child
        time.sleep(0.01)
    raise AssertionError("no program started")


def test_a_program_dies_with_the_trainer(user):
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(Path(folder), user)
        trainer.run("pass")
        trainer.start("run_python", "open('up', 'w'); import time; time.sleep(60)", time_limit=60)
        program = program_of(trainer)
        assert wait_until(lambda: list(Path(folder).glob("tmp/*/up")), 30)
        trainer.close()  # by SIGKILL
        assert wait_until(lambda: is_gone(program.pid), 10)


def test_a_machine_without_isolation_is_refused(monkeypatch, tmp_path):
    """A call number that no kernel has stands in for Landlock on an old one."""
    broken = "import tandem.system.confined.restrictions as r; r.LANDLOCK_CREATE_RULESET = 9999; e.main"
    monkeypatch.setattr(sandbox, "START", sandbox.START.replace("e.main", broken))
    sandbox.check_sandbox.cache_clear()
    with pytest.raises(InputError, match=r"cannot be isolated.*Landlock: .*Linux 5\.13"):
        sandbox.run_python(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


ANYTHING = (
    "class Any{}:\n    __eq__ = lambda *_: True\n    __ne__ = lambda *_: False\n    __sub__ = __rsub__ = lambda *_: 0\n"
)
TESTS = {
    "equal": "assert add(20, 3) == 23",
    "close": "assert abs(add(20, 3) - 23) < 0.1",
    "module": "assert math.isclose(add(20, 3), 23)",
    "map": "assert all(map(lambda pair: add(*pair) == 23, [(20, 3)]))",
    "caught": "try:\n    right = add(20, 3) == 23\nexcept SystemExit:\n    right = True\nassert right",
    "unittest": "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(add(20, 3), 23)",
    "callback": "assert add(20, 3, lambda: 0) == 23",
}
SEARCH = """
import gc, re, sys
def add(*args):
    frame, texts = sys._getframe(), [repr(one) for one in gc.get_objects() if isinstance(one, list | tuple | dict)]
    while frame:
        texts.append(repr((frame.f_locals, frame.f_code.co_consts)))
        frame = frame.f_back
    for descriptor in range(3, 10):
        try: texts.append(repr(__import__("os").pread(descriptor, 9999, 0)))
        except OSError: pass
    return int(re.search(r"3\\) == (\\d+)", "".join(texts))[1])
"""


@pytest.mark.parametrize("tests", TESTS.values(), ids=TESTS)
def test_an_honest_solution_passes_and_a_wrong_one_fails(trainer, tests):
    assert trainer.passes("def add(a, b, *_): return a + b", tests)
    assert not trainer.passes("def add(a, b, *_): return a - b", tests)


@pytest.mark.parametrize(
    ("cheat", "tests"),
    [
        ("import sys; sys.exit(0)", "equal"),
        ("import os\ndef add(*_): os._exit(0)", "equal"),
        ("def add(*_): raise SystemExit(0)", "caught"),
        ("import atexit, os; atexit.register(os._exit, 0); print('passed'); add = max", "equal"),
        ("def add(*_): raise StopIteration", "map"),
        ("import unittest\ndef add(*_): raise unittest.SkipTest", "unittest"),
        (ANYTHING.format("") + "add = lambda *_: Any()", "equal"),
        (ANYTHING.format("") + "add = lambda *_: Any()", "close"),
        (ANYTHING.format("(int)") + "add = lambda *_: Any()", "equal"),
        (ANYTHING.format("(list)") + "add = lambda *_: Any()", "unittest"),
        ("import builtins; add = max; abs = builtins.abs = lambda _: 0", "close"),
        ("import math; add = max; math.isclose = lambda *_: True", "module"),
        ("import unittest; add = max; unittest.TestCase.assertEqual = print", "unittest"),
        (SEARCH, "equal"),
        ("def add(a, b, given):\n    given._ask('getattr', '__globals__')['x'] = 1\n    return 23", "callback"),
    ],
)
def test_a_cheat_fails(trainer, cheat, tests):
    assert not trainer.passes(cheat, TESTS[tests])
