"""Lets tests in one process call the code under test in another, which therefore can neither read nor patch them.

Plain data crosses by value and is rebuilt from Python's own types, so no object can claim to equal everything. Any
other object stays where it is, and the other side gets a `Remote` for it. The format is JSON, because a pickle from
the code under test could change the classes that the tests compare with.
"""

import builtins
import json
import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Collection
from functools import partialmethod
from importlib import import_module
from types import CoroutineType
from typing import Any

SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, bytes, bytearray)}
AS_TEXT = {"Decimal": "decimal", "Fraction": "fractions", "complex": "builtins"}  # with their modules
AS_ISO_TEXT = ("datetime", "date", "time")
# What can be done to a Remote. Comparisons and arithmetic are missing, because tests decide by them.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": operator.call, "iter": iter, "next": next, "getattr": getattr, "setattr": setattr, "len": len, "bool": bool,
    "getitem": operator.getitem, "setitem": operator.setitem, "str": str, "repr": repr,
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "run": lambda coroutine: import_module("asyncio").run(coroutine),
}  # fmt: skip


class Remote:
    """An object in the other process. It equals only itself."""

    def __init__(self, channel: "Channel", number: int) -> None:
        vars(self).update(_channel=channel, _number=number)

    def _ask(self, operation: str, /, *args: Any, **keywords: Any) -> Any:
        return self._channel.ask(operation, [self, *args], keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__"):  # libraries compare through such hooks
            raise AttributeError(name)
        return self._ask("getattr", name)


for _operation in OPERATIONS.keys() - {"getattr", "run"}:
    setattr(Remote, f"__{_operation}__", partialmethod(Remote._ask, _operation))


class Channel:
    """One end of the connection. If the other end breaks the protocol, this process exits, so no test can catch it."""

    def __init__(self, descriptor: int, offered: Collection[str]) -> None:
        """`offered` are the operations that the other process may apply to this one's objects."""
        self._stream = os.fdopen(descriptor, "rb")
        self._output = os.fdopen(os.dup(descriptor), "wb")
        self._offered = offered
        self._lent: dict[int, Any] = {}  # by number, which is the order of lending
        self._numbers: dict[int, int] = {}  # by id
        self._borrowed: dict[int, Remote] = {}
        self._lock = threading.RLock()

    def send(self, kind: str, value: Any) -> None:
        """Send a message."""
        self._output.write(json.dumps([kind, self._encode(value)]).encode() + b"\n")
        self._output.flush()

    def receive(self) -> tuple[str, Any]:
        """Answer the other process's requests until it sends another kind of message, and return that message."""
        while True:
            try:
                kind, encoded = json.loads(self._stream.readline())
                value = self._decode(encoded)
            except Exception:
                os._exit(1)
            if kind not in self._offered:
                return kind, value
            self._serve(kind, *value)

    def ask(self, operation: str, args: list[Any], keywords: dict[str, Any]) -> Any:
        """Have the other process apply an operation, and return its result or raise its error."""
        with self._lock:
            self.send(operation, [args, keywords])
            kind, value = self.receive()
        if kind == "result":
            result, changed = value
            for position, contents in changed.items():
                _refill(args[position], contents)
            return result
        error = getattr(builtins, value[0], None) if kind == "error" else None
        # StopIteration from a call would end a test's `map` or `all` early, as a success.
        if not (isinstance(error, type) and issubclass(error, Exception)) or (
            issubclass(error, StopIteration) and operation != "next"
        ):
            os._exit(1)
        raise error(value[1])

    def _serve(self, operation: str, args: list[Any], keywords: dict[str, Any]) -> None:
        before = list(map(self._encode, args))
        try:
            result = OPERATIONS[operation](*args, **keywords)
            changed = {position: arg for position, arg in enumerate(args) if self._encode(arg) != before[position]}
            self.send("result", [result, changed])
        except Exception as error:
            builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            self.send("error", [builtin.__name__, str(error)])

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or isinstance(value, int | float | str):
            return value
        if kind is Remote:
            return ["yours", value._number]
        if isinstance(value, dict):
            return ["dict", [[self._encode(key), self._encode(item)] for key, item in value.items()]]
        for name, sequence in SEQUENCES.items():
            if isinstance(value, sequence):
                return [name, list(map(self._encode, value))]
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            plain = self._encode(value.tolist())
            return ["array", [plain, value.dtype.name]] if kind.__name__ == "ndarray" else plain
        if kind.__module__ == ("datetime" if kind.__name__ in AS_ISO_TEXT else AS_TEXT.get(kind.__name__)):
            return [kind.__name__, str(value)]
        if kind is range:
            return ["range", [value.start, value.stop, value.step]]
        number = self._numbers.setdefault(id(value), len(self._numbers))
        self._lent[number] = value
        return ["coroutine" if kind is CoroutineType else "mine", number]

    def _decode(self, encoded: Any) -> Any:
        match encoded:
            case None | int() | float() | str():
                return encoded
            case ["yours", number]:
                return self._lent[number]
            case ["mine", int(number)]:
                return self._borrowed.setdefault(number, Remote(self, number))
            case ["coroutine", int(number)]:
                return _awaited(Remote(self, number))
            case ["dict", pairs]:
                return {self._decode(key): self._decode(item) for key, item in pairs}
            case ["array", [items, dtype]]:
                return import_module("numpy").array(self._decode(items), None if dtype[:3] in ("str", "byt") else dtype)
            case ["range", bounds]:
                return range(*bounds)
            case [name, str(text)] if name in AS_ISO_TEXT:
                return getattr(import_module("datetime"), name).fromisoformat(text)
            case [name, str(text)]:
                return getattr(import_module(AS_TEXT[name]), name)(text)
        name, items = encoded
        return SEQUENCES[name](map(self._decode, items))


async def _awaited(coroutine: Remote) -> Any:
    return coroutine._ask("run")


def _refill(original: Any, contents: Any) -> None:
    """Repeat here what a function did to its argument, such as sorting it in place."""
    if isinstance(original, dict | set):
        original.clear()
        original.update(contents)
    elif isinstance(original, list | deque | bytearray):
        original.clear()
        original.extend(contents)
    elif type(original).__module__ == "numpy":
        original[...] = contents
