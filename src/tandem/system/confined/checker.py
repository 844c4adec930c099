"""Runs the tests of a solution, which is in another process."""

import ast
import builtins
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from types import CoroutineType, FunctionType, GeneratorType
from typing import Any

from tandem.system.confined.remote import Channel

_passed: set[str] = set()  # the names of tests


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
    offered = {name for name in names if not name.startswith("__")}
    found = {name: lookup(name) for name in sorted(wanted & offered)}
    namespace.update(found, __passing__=_passing)

    def attribute(name: str) -> Any:
        if name not in offered:
            raise AttributeError(name)
        return lookup(name)

    sys.modules["solution"] = type(sys)("solution")
    vars(sys.modules["solution"]).update(found, __getattr__=attribute)

    if "unittest" in helpers + tests:
        _watch_test_cases()
    _instrument(tree)
    try:
        exec(compile(tree, "<tests>", "exec"), namespace)
    except SystemExit as end:  # unittest.main() ends so
        if end.code:
            os._exit(1)
    _run_the_rest(namespace, used, entry_point)
    os._exit(0)


def is_bare_comparison(node: ast.AST) -> bool:
    """Whether this is a statement such as `f(1) == 2`, which can only be meant as an assertion."""
    match node:
        case ast.Expr(ast.Compare() | ast.UnaryOp(ast.Not())):
            return True
        case ast.Expr(ast.BoolOp(values=values)):
            return is_bare_comparison(ast.Expr(values[-1]))
    return False


def _instrument(tree: ast.Module) -> None:
    """Turn bare comparisons into assertions, and have each test function note that it has passed."""
    owners = {child: f"{node.name}." for node in tree.body if isinstance(node, ast.ClassDef) for child in node.body}
    nodes: list[Any] = list(ast.walk(tree))
    for node in nodes:
        for _, body in ast.iter_fields(node):
            if isinstance(body, list):
                body[:] = [ast.Assert(one.value) if is_bare_comparison(one) else one for one in body]
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test"):
            note = ast.parse(f"__passing__({owners.get(node, '') + node.name!r})", mode="eval").body
            node.body = [ast.With([ast.withitem(note)], node.body)]
    ast.fix_missing_locations(tree)


@contextmanager
def _passing(name: str) -> Iterator[None]:
    yield
    _passed.add(name)


def _watch_test_cases() -> None:
    """Make a failure in unittest final, whoever runs the test and whatever becomes of the result."""
    unittest = import_module("unittest")
    run = unittest.TestCase.run

    def watched(case: Any, result: Any = None) -> Any:
        method = getattr(case, case._testMethodName)
        if import_module("inspect").iscoroutinefunction(method) and not hasattr(case, "asyncSetUp"):
            setattr(case, case._testMethodName, partial(_run_to_its_end, method))  # unittest would not await it
        result = run(case, result)
        if not result.wasSuccessful():
            os._exit(1)
        _passed.add(case.id())
        return result

    unittest.TestCase.run = watched


def _run_the_rest(namespace: dict[str, Any], used: set[str], entry_point: str) -> None:
    """Run the tests that have not passed yet: HumanEval's `check`, `test_` functions and classes of tests."""
    unittest = sys.modules.get("unittest")
    for name, value in list(namespace.items()):
        if not isinstance(value, FunctionType | type) or value.__module__ != "__main__":
            continue
        if isinstance(value, FunctionType):
            is_helper = name in used and value.__code__.co_argcount
            if name == "check" and entry_point and not is_helper:
                _run_to_its_end(value, namespace[entry_point])
            elif name.startswith("test") and name not in _passed and not is_helper:
                _run_to_its_end(value)
        elif unittest and issubclass(value, unittest.TestCase):
            cases = [one for one in unittest.defaultTestLoader.loadTestsFromTestCase(value) if one.id() not in _passed]
            assert unittest.TestSuite(cases).run(unittest.TestResult()).wasSuccessful()
        elif name.startswith("Test"):
            for method in dir(value):
                if method.startswith("test") and f"{name}.{method}" not in _passed:
                    _run_to_its_end(getattr(value(), method))


def _run_to_its_end(test: Callable[..., Any], *arguments: Any) -> None:
    result = test(*arguments)
    if isinstance(result, CoroutineType):
        import_module("asyncio").run(result)
    elif isinstance(result, GeneratorType):
        list(result)
