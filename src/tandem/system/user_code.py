"""Imports what a config names as `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from tandem.errors import InputError, did_you_mean


def load_object(target: str, modules: dict[str, ModuleType] | None = None) -> Any:
    """Load the object that `target` names. A file is run anew, unless it is among the `modules` of earlier calls."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise InputError(f"{target!r} names nothing. Write 'file.py:name' or 'package.module:name'.")
    modules = {} if modules is None else modules
    if source not in modules:
        modules[source] = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    found: Any = modules[source]
    for part in name.split("."):
        if not hasattr(found, part):
            raise InputError(f"{source} has no function {name!r}.{did_you_mean(part, dir(found))}")
        found = getattr(found, part)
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
    if not path.is_file():
        siblings = (sibling.name for sibling in path.parent.glob("*.py"))
        raise InputError(f"there is no file {path}.{did_you_mean(path.name, siblings)}")
    # Under its own name where that is free, so that a sibling which imports it gets the same module.
    name = path.stem.replace(".", "_")
    name = f"tandem_user_{name}" if name in sys.modules or name in sys.stdlib_module_names else name
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
