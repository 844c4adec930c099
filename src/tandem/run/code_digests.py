"""Digests of the user's code: its source text and arguments, and the user's own files that it imports."""

import ast
import functools
import importlib.util
import inspect
import itertools
import re
import shlex
import sys
import sysconfig
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, MethodType
from typing import Any

from tandem.system.digest import digest

NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
SCRIPTS = (".py", ".js", ".mjs", ".ts", ".sh")


def source_of(file: Path) -> bytes:
    """Read a source file, with the same line ends on every system."""
    return file.read_bytes().replace(b"\r\n", b"\n")


def file_of(place: str) -> Path | None:
    """Find the source file that the `file.py` or `package.module` of a config names."""
    if not place.endswith(".py"):
        with suppress(ImportError, ValueError):
            place = getattr(importlib.util.find_spec(place), "origin", None) or ""
    return Path(place) if place.endswith(".py") and Path(place).is_file() else None


def command_files(command: str) -> list[Path]:
    """Find the scripts that a command runs, such as that of an MCP server."""
    words = shlex.split(command)
    files = [Path(word) for word in words if word.endswith(SCRIPTS) and Path(word).is_file()]
    modules = [word for flag, word in itertools.pairwise(words) if flag == "-m"]
    return files + [file for module in modules for file in _module_files(f"{module}.__main__", _search_path())]


def file_digests(
    key: str, files: Iterable[Path], but: Iterable[Path] = (), import_path: Sequence[str] = ()
) -> dict[str, str]:
    """Digest these files and all that they import, as far as they are the user's, each under `key (its name)`.

    Those in `but` are left out. `import_path` is the `sys.path` of another process that runs them.
    """
    found: set[Path] = set()
    waiting = list(files)
    while waiting:
        file = waiting.pop().resolve()
        if file not in found and _is_users(file):
            found.add(file)
            waiting += _imported_files(source_of(file), file.parent, import_path) if file.suffix == ".py" else []
    found -= {file.resolve() for file in but}
    names = sorted({file.name for file in found})  # not paths, so that a project may move
    return {f"{key} ({name})": digest(sorted(source_of(file) for file in found if file.name == name)) for name in names}


def object_digests(key: str, value: Any) -> dict[str, str]:
    """Digest what Python passed: a function, a class or an instance, with all that it wraps or uses."""
    walk = _Walk()
    return {f"{key} (from Python)": digest(walk.parts(value))} | file_digests(key, walk.files)


class _Walk:
    """Follows an object's references, and collects the files that define what it finds.

    The main script counts only by the functions that are used, because it also holds settings that may change.
    Numbers and texts count by their value. Lists and dicts are only searched for code, since they often hold a log.
    """

    def __init__(self) -> None:
        self.files: list[Path] = []
        self._seen: dict[int, Any] = {}

    def parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, int | float | str | frozenset | re.Pattern):
            yield value
        elif id(value) not in self._seen:
            self._seen[id(value)] = value  # which also keeps its id from being used again
            yield from self._own_parts(value)
            for inner in self._references(value):
                yield from self.parts(inner)

    def _own_parts(self, value: Any) -> Iterator[Any]:
        if inspect.isfunction(value) or inspect.isclass(value):
            yield value.__qualname__
        if file := _users_file(value):
            self.files.append(file)
        elif _is_in_main(value):
            yield (source := _source(value))
            self.files += _imported_files(textwrap.dedent(source), None)

    def _references(self, value: Any) -> Iterable[Any]:
        if isinstance(value, tuple):
            return value
        if isinstance(value, list | dict):
            return filter(callable, value.values() if isinstance(value, dict) else value)
        if isinstance(value, functools.partial):
            return value.func, value.args, tuple(sorted(value.keywords.items()))
        if isinstance(value, MethodType | staticmethod | classmethod):
            return value.__func__, getattr(value, "__self__", None)
        if inspect.isfunction(value):
            return *(_globals_used(value) if _is_in_main(value) else ()), value.__defaults__, *_enclosed(value)
        if inspect.isclass(value):
            return (*value.__bases__, *_attributes(value)) if _is_in_main(value) else ()
        if inspect.ismodule(value):
            return ()
        # A library's object may have any state, so only the code that it holds is followed.
        is_users = _is_in_main(type(value)) or _users_file(type(value))
        return type(value), *(each for each in _attributes(value) if is_users or inspect.isroutine(each))


def _attributes(value: Any) -> list[Any]:
    found = getattr(value, "__dict__", {})
    return [found[name] for name in sorted(found) if name not in ("__firstlineno__", "__static_attributes__")]


def _globals_used(function: Any) -> list[Any]:
    """List the global variables that a function names, and the modules that it reaches as `package.module`."""

    def names_in(code: CodeType) -> list[str]:
        return [*code.co_names, *(name for inner in filter(inspect.iscode, code.co_consts) for name in names_in(inner))]

    names = sorted(set(names_in(function.__code__)))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    for module in filter(inspect.ismodule, used):  # it grows meanwhile
        inner = (sys.modules.get(f"{module.__name__}.{name}") for name in names)
        used += [each for each in inner if each and each is not module]
    return used


def _enclosed(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not assigned yet
            yield cell.cell_contents


def _is_in_main(value: Any) -> bool:
    if inspect.isfunction(value):  # a decorator gives its wrapper the `__module__` of what it wraps
        return value.__globals__.get("__name__") == "__main__"
    return inspect.isclass(value) and value.__module__ == "__main__"


def _source(value: Any) -> str:
    try:
        return inspect.getsource(getattr(value, "__code__", value))
    except (OSError, TypeError):  # typed at a prompt
        return ""


def _users_file(value: Any) -> Path | None:
    """Find the file that defines a module, class or function, if it is the user's and not the main script."""
    if inspect.ismethod(value) or _is_in_main(value) or value is sys.modules.get("__main__"):
        return None
    with suppress(OSError, TypeError):
        if (file := Path(inspect.getfile(value)).resolve()).suffix == ".py" and file.is_file() and _is_users(file):
            return file
    return None


def _is_users(file: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"}.intersection(file.parts)
    return not is_installed and not any(map(file.is_relative_to, NOT_THE_USERS))


def _imported_files(source: str | bytes, folder: Path | None, import_path: Sequence[str] = ()) -> list[Path]:
    """Find what the import statements in a source name, also those inside functions. Nothing is imported."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return []
    places = [*[str(folder)] * bool(folder), *import_path, *_search_path()]
    files: list[Path] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            files += [file for alias in node.names for file in _module_files(alias.name, places)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names = [str(each.value) for each in node.args[:1] if isinstance(each, ast.Constant)]
            files += [file for name in names for file in _module_files(name, places)]
        elif isinstance(node, ast.ImportFrom):
            package = Path(folder or ".", *[".."] * (node.level - 1)).resolve()
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if node.module else alias.name
                files += _module_files(name, [str(package)] if node.level else places)
            files += package.glob("__init__.py") if node.level else []
    return files


def _module_files(name: str, places: list[str]) -> Iterator[Path]:
    """Yield the file of a module, after those of the packages that it is in."""
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, places)) is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin)
        places = list(spec.submodule_search_locations or ())


def _search_path() -> list[str]:
    return [*sys.path, str(Path.cwd())]
