"""Inside a worker: loads one function, then answers calls until it is killed."""

import builtins
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from tandem.errors import InputError, did_you_mean
from tandem.rewards.local import Local
from tandem.rewards.outcome import Failure, Outcome
from tandem.rewards.worker import Clock


def serve(target: str, requests: Connection, replies: Connection) -> None:
    """Reply with the function's signature, or why it cannot be loaded; then with an outcome for each request."""
    sending = threading.Lock()

    def send(reply: object) -> None:
        with sending:
            replies.send(reply)

    try:
        function = Local(_load(target))
    except InputError as error:
        return send(Failure(str(error)))
    except (Exception, SystemExit) as error:
        failure = Failure.of(error)
        return send(Failure(f"loading {target} {failure.what}:\n{failure.detail}"))
    _stop_clock_for_imports(send)
    send(function.signature)
    while True:
        try:
            keywords, count = requests.recv()
        except (AttributeError, ImportError) as error:
            send(Outcome(failure=Failure("cannot receive its columns in a worker process", str(error))))
        else:
            send(function.start(keywords, count)())


def _load(target: str) -> Callable[..., Any]:
    source, _, name = target.rpartition(":")
    found: Any = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    for part in name.split("."):
        if not hasattr(found, part):
            raise InputError(f"{source} has no function {name!r}.{did_you_mean(part, dir(found))}")
        found = getattr(found, part)
    if not callable(found) or isinstance(found, type):
        raise InputError(f"{name!r} in {source} is not a function. Name a function or a callable object.")
    return found


def _import_module(name: str) -> ModuleType:
    sys.path.append("")  # the `tandem` command, unlike `python`, does not look in the working directory
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"there is no module {name!r}. Install it, or name a file as in 'file.py:name'.") from None
        raise


def _import_file(path: Path) -> ModuleType:
    # Under its own name where that is free, so that a sibling which imports it gets the same module.
    name = path.stem.replace(".", "_")
    name = f"tandem_reward_{name}" if name in sys.modules or name in sys.stdlib_module_names else name
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _stop_clock_for_imports(send: Callable[[Clock], None]) -> None:
    """A slow `import` inside the function would otherwise time out in every new worker, and so for ever."""
    plain_import, pid = builtins.__import__, os.getpid()
    outermost = threading.Lock()
    seen: set[str] = set()

    def timed_import(name: str, *args: Any, **kwargs: Any) -> ModuleType:
        if name in sys.modules or name in seen or os.getpid() != pid or not outermost.acquire(blocking=False):
            return plain_import(name, *args, **kwargs)
        seen.add(name)
        send(Clock.STOP)
        try:
            return plain_import(name, *args, **kwargs)
        finally:
            send(Clock.GO)
            outermost.release()

    builtins.__import__ = timed_import
