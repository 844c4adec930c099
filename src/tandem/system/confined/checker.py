"""Runs the tests of a solution, which is in another process."""

import ast
import builtins
import os
import sys
from contextlib import suppress
from importlib import import_module
from types import FunctionType
from typing import Any

from tandem.system.confined.remote import Channel


def check(namespace: dict[str, Any], descriptor: int, helpers: str, tests: str, entry_point: str) -> None:
    """Run the tests in the namespace of `__main__`, and exit with the status 0 if and only if they all pass."""
    channel = Channel(descriptor, offered=("call", "iter", "next"))  # attributes would lead to the tests' source
    _, (names, lookup) = channel.receive()
    tree = ast.parse(tests)
    nodes = list(ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    imported = {node.name for node in nodes if isinstance(node, ast.alias)}
    with_attributes = {getattr(node.value, "id", "") for node in nodes if isinstance(node, ast.Attribute)}

    # The solution gets to define only what nothing else does. It must not replace `abs`, `math` or a helper.
    exec(helpers, namespace)
    namespace.pop(entry_point, None)
    for name in sorted(with_attributes & sys.stdlib_module_names - namespace.keys() - {entry_point}):
        with suppress(ImportError):
            namespace[name] = import_module(name)
    wanted = ((used | imported) - namespace.keys() - vars(builtins).keys()) | {entry_point}
    solution = sys.modules["solution"] = type(sys)("solution")
    vars(solution).update({name: lookup(name) for name in sorted(wanted) if name in names})
    namespace.update({name: value for name, value in vars(solution).items() if not name.startswith("__")})

    try:
        exec(compile(tree, "<tests>", "exec"), namespace)
    except SystemExit as end:  # unittest.main() ends so
        os._exit(bool(end.code))
    _run_uncalled(namespace, used, entry_point)
    os._exit(0)


def _run_uncalled(namespace: dict[str, Any], used: set[str], entry_point: str) -> None:
    """Run the tests that the source only defines: HumanEval's `check`, `test_` functions and unittest's classes."""
    for name, value in list(namespace.items()):
        if name in used or not isinstance(value, FunctionType | type) or value.__module__ != "__main__":
            continue
        if name == "check" and entry_point:
            value(namespace[entry_point])
        elif isinstance(value, FunctionType) and name.startswith("test"):
            value()
        elif (
            (unittest := sys.modules.get("unittest"))
            and isinstance(value, type)
            and issubclass(value, unittest.TestCase)
        ):
            assert unittest.defaultTestLoader.loadTestsFromTestCase(value).run(unittest.TestResult()).wasSuccessful()
        elif isinstance(value, type) and name.startswith("Test"):
            for method in [method for method in dir(value) if method.startswith("test")]:
                getattr(value(), method)()
