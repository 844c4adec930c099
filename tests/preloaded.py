"""Runs Python commands in forks of a process that has imported PyTorch and Tandem already, which saves seconds each.

`run` and `start` take the command that `subprocess` would. The ranks that such a process starts are forks too. A test
of what gets imported, or of a variable that is read on import, needs `subprocess` and a new interpreter.
"""

import atexit
import functools
import gc
import io
import itertools
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import tandem

ROOT = Path(__file__).parents[1]
FLAGS = ("-u", "-P")  # the interpreter's flags that a fork can honour
ENVIRONMENT = dict(os.environ)  # as conftest.py leaves it, before any test changes it


@functools.cache
def context():
    """The `multiprocessing` context whose processes are forks of the preloaded one."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["tests.imports"])
    with mock.patch.dict(os.environ, ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}, clear=True):
        multiprocessing.forkserver.ensure_running()
    return forks


@contextmanager
def start(command, stdout, stderr=None, cwd=None, variables=None):
    """Yields the `multiprocessing.Process`, and kills it afterwards. Its output is appended to the named files."""
    files = (stdout, stderr or stdout)
    for file in files:
        Path(file).touch()
    environment = {**os.environ, **(variables or {})}
    process = context().Process(target=_enter, args=(list(map(str, command)), files, cwd or Path.cwd(), environment))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def run(command, cwd=None, variables=None, timeout=400):
    """Like `subprocess.run` with the output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        stdout = Path(folder, "stdout")
        stderr = Path(folder, "stderr")
        with start(command, stdout, stderr, cwd, variables) as process:
            process.join(timeout)
            assert process.exitcode is not None, f"still running after {timeout} s:\n{stderr.read_text()}"
        return subprocess.CompletedProcess(command, process.exitcode, stdout.read_text(), stderr.read_text())


def _popen_by_forking(self, args, *arguments, _popen=subprocess.Popen.__init__, **options):
    """Runs a Python command in the child's copy of this interpreter, in place of a new one."""
    if _is_worth_a_fork(args):
        options["preexec_fn"] = functools.partial(_enter_child, list(map(str, args)), dict(options))
    _popen(self, args, *arguments, **options)


def _is_worth_a_fork(command):
    """Tandem's own scripts, which supervise rewards and servers, are meant to run without PyTorch."""
    if not isinstance(command, list | tuple) or command[0] != sys.executable:
        return False
    if "tandem.launch.follower" in command:  # a rank's supervisor, so that the rank is a fork too
        return True
    first = next(str(word) for word in command[1:] if word not in FLAGS)
    return first == "-m" or not (first.startswith("-") or Path(first).is_relative_to(Path(tandem.__file__).parent))


def _enter(command, files, cwd, environment):
    for descriptor, file in enumerate(files, 1):
        opened = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY)
        os.dup2(opened, descriptor)
        os.close(opened)
    os.chdir(cwd)
    subprocess.Popen.__init__ = _popen_by_forking  # torchrun has imported the class by its name
    _interpret(command, environment)


def _enter_child(command, options):
    """Does what `exec` would. Closing the other files also tells the parent's `Popen` that the child has started."""
    if prepare := options.get("preexec_fn"):
        prepare()
    gc.freeze()  # or the parent's garbage could close a number that has been given to another file
    kept = [2, *sorted(options.get("pass_fds", ())), os.sysconf("SC_OPEN_MAX")]
    for below, above in itertools.pairwise(kept):
        os.closerange(below + 1, above)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # as Python does when it starts
    _interpret(command, dict(options.get("env") or os.environ))


def _interpret(command, environment):
    """Runs `python [FLAGS] (-m MODULE | -c CODE | SCRIPT) ...` in this process, and exits with its status."""
    status = 1
    try:
        os.environ.clear()
        os.environ.update(environment)
        atexit._clear()
        _reopen_output()
        _run_main(command[1:])
        status = 0
    except SystemExit as request:
        if isinstance(request.code, int | None):
            status = request.code or 0
        else:
            print(request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        os._exit(status)


def _reopen_output():
    """In place, because logging's handlers hold these streams. Unbuffered, so that no fork repeats what they hold."""
    sys.stdout = sys.__stdout__  # the parent may have wrapped them
    sys.stderr = sys.__stderr__
    for descriptor, stream in enumerate((sys.stdout, sys.stderr), 1):
        stream.__init__(io.FileIO(descriptor, "w", closefd=False), "utf-8", stream.errors, write_through=True)


def _run_main(words):
    while words[0] in FLAGS:
        words = words[1:]
    if words[0] == "-m":
        sys.argv = words[1:]
        if not hasattr(sys.modules.get(words[1]), "__path__"):
            sys.modules.pop(words[1], None)  # or runpy warns that it was imported before it ran
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
    else:
        sys.argv = words
        sys.path.insert(0, str(Path(words[0]).resolve().parent))
        runpy.run_path(words[0], run_name="__main__")
