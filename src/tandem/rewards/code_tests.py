"""The built-in reward `python_tests`: runs the code in each answer against its row's tests, in the sandbox."""

import ast
import json
import math
import re
import textwrap
from collections.abc import Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tandem.errors import InputError
from tandem.rewards.builtin import cells_of, require_seconds, require_whole_number
from tandem.rewards.calls import report
from tandem.rewards.outcome import TIMED_OUT, Score
from tandem.rewards.text import THINKING_CLOSES, THINKING_OPENS, Reply, conclusion, text_of
from tandem.system.confined.checker import is_bare_comparison
from tandem.system.sandbox import CORES, check_sandbox, run_python, run_tests

FENCED = re.compile(r"^[ \t]*```[ \t]*(\w*)[^\n]*\n(.*?)(?:```[ \t\r]*$|\Z)", re.MULTILINE | re.DOTALL)
DEFINITION = re.compile(r"^\s*(?:async +)?(?:def|class) ", re.MULTILINE)
CHECKING = re.compile(r"_?(assert|fail|raises|exit)")  # starts the name of a function that can fail a test
TOLERANCE = 1e-5  # for an expected output with a decimal point
# APPS's problems with an `fn_name`. Its own checker supplies such imports, and allows for results wrapped in a list.
APPS_IMPORTS = """import bisect, collections, functools, heapq, itertools, math
from typing import *
from collections import *
"""
CALLS = (
    APPS_IMPORTS
    + """
import json, solution
cases = json.loads({cases!r})
function = getattr(solution.Solution() if hasattr(solution, "Solution") else solution, {name!r})
for arguments, expected in zip(cases["inputs"], cases["outputs"], strict=True):
    result = json.loads(json.dumps(function(*arguments), default=list))
    assert expected in (result, [result])
"""
)


@dataclass(frozen=True)
class Tests:
    """The tests that one row's answers must pass."""

    source: str = ""  # Python that calls the answer's code
    exchanges: tuple[tuple[str, str], ...] = ()  # standard inputs, each with the output that it must give
    entry_point: str = ""
    stub: str = ""  # Python that comes before the answer's code and before the tests, such as HumanEval's prompt


def python_tests(
    completions: Sequence[Reply],
    *,
    column: str | list[str] = "tests",
    time_limit: float = 5,
    memory_mb: int = 1024,
    **kwargs: Any,
) -> list[float | None]:
    """1 where the answer's code passes all the row's tests, else 0. None where the row has no tests."""
    require_seconds("time_limit", time_limit)
    require_whole_number("memory_mb", memory_mb, least=64)
    names: list[Any] = column if column and isinstance(column, list) else [column]
    cells = [cells_of(name, completions, kwargs) for name in names]
    check_sandbox()
    jobs = []
    for index, completion in enumerate(completions):
        row = {name: values[index] for name, values in kwargs.items() if isinstance(values, list)}
        tests = read_tests([values[index] for values in cells], row)
        jobs.append((find_code(text_of(completion), row.get("prompts"), bool(tests.source)), tests))
    distinct = list(dict.fromkeys(jobs))
    with ThreadPoolExecutor(CORES) as threads:
        results = threads.map(lambda job: _score(job[0], job[1], time_limit, memory_mb), distinct)
        found = dict(zip(distinct, results, strict=True))
    scores = [found[job] for job in jobs]
    report("python_tests", scores, kwargs, **({"no_tests": scores.count(None)} if None in scores else {}))
    return [None if score is None else float(score == 1) for score in scores]


def find_code(text: str, prompt: Any, needs_definition: bool) -> str:
    """Return the last block of Python after any thinking, or the whole answer if it has no block."""
    text = THINKING_CLOSES.split(text)[-1]
    if THINKING_OPENS.match(text.lstrip()):
        return ""
    if isinstance(prompt, str) and len(re.findall("^```", prompt, re.MULTILINE)) % 2:  # the prompt has opened the block
        return text.partition("```")[0]
    text = conclusion(text) if "<answer>" in text else text
    blocks = FENCED.findall(re.sub(r"(?<=[^\s`]) *(?=```py)", "\n", text))
    named = [code for language, code in blocks if language.lower().startswith("py")]
    codes = named or [code for language, code in blocks if not language] or [text]
    # An example of its use often follows a function.
    return ([code for code in codes if needs_definition and DEFINITION.search(code)] or codes)[-1]


def read_tests(cells: Sequence[Any], row: Mapping[str, Any]) -> Tests:
    """Read a row's cells of tests. The row's other columns are for MBPP's set-up code and HumanEval's function."""
    parts = [part for cell in cells for part in _parts(cell)]
    source = "\n".join(part for part in parts if isinstance(part, str))
    exchanges = tuple(part for part in parts if not isinstance(part, str))
    if not source.strip():
        return Tests("", exchanges)
    source = "\n".join([*map(str, _parts(row.get("test_imports")) + _parts(row.get("test_setup_code"))), source])
    entry_point = row.get("entry_point") or ""
    _check_source(source, entry_point)
    stub = APPS_IMPORTS if source.startswith(APPS_IMPORTS) else ""
    prompt = row.get("prompt") or row.get("prompts")
    if entry_point and isinstance(prompt, str) and f"def {entry_point}(" in prompt:
        with suppress(SyntaxError):
            ast.parse(prompt)
            stub = prompt
    return Tests(source, exchanges, entry_point, stub)


def _check_source(source: str, entry_point: str) -> None:
    """Refuse tests that no answer could pass, or that any would."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"The tests are not valid Python ({error}): {source!r:.200}") from None
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} | ({"check"} if entry_point else set())
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    idle = [node for node in functions if node.name not in used and not node.name.startswith("test")]
    if any(node.name == "check" for node in idle):
        raise InputError("The tests define `check` but never call it. Name the function in a column `entry_point`.")
    if not any(_can_fail(node) for statement in tree.body if statement not in idle for node in ast.walk(statement)):
        raise InputError(f"The tests check nothing. Use `assert`, at the top or in a `test_` function: {source!r:.200}")


def _can_fail(node: ast.AST) -> bool:
    name = getattr(node, "id", "") or getattr(node, "attr", "")
    return isinstance(node, ast.Assert | ast.Raise) or is_bare_comparison(node) or bool(CHECKING.match(name))


def _parts(cell: Any) -> list[str | tuple[str, str]]:
    """Split a cell into pieces of Python source, and pairs of a standard input and its output."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if cell is None or cell != cell:  # an empty cell may be NaN
        return []
    if isinstance(cell, list | tuple):
        return [part for item in cell for part in _parts(item)]
    text = None
    if isinstance(cell, str):
        text = cell
        try:
            cell = json.loads(text, parse_int=str)  # APPS has integers beyond what Python converts
        except ValueError:
            return [text]
        if not isinstance(cell, dict):
            return _parts(cell) if isinstance(cell, list) else [text]
    if isinstance(cell, Mapping):
        inputs: Any = cell.get("inputs", cell.get("input"))
        outputs: Any = cell.get("outputs", cell.get("output"))
        are_paired = isinstance(inputs, Sized) and isinstance(outputs, Sized) and len(inputs) == len(outputs)
        if are_paired and (name := cell.get("fn_name")):
            cases = text or json.dumps({"inputs": inputs, "outputs": outputs}, default=lambda array: array.tolist())
            return [CALLS.format(cases=cases, name=name)] if len(inputs) else []
        if isinstance(inputs, str) and outputs is not None:
            return [(inputs, _lines(outputs))]
        if are_paired:
            return [(_lines(given), _lines(wanted)) for given, wanted in zip(inputs, outputs, strict=True)]
    raise InputError(
        'Tests must be Python source, a list of statements, or {"inputs": [...], "outputs": [...]} with as many of '
        f"each, not {cell!r:.200}"
    )


def _lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _score(code: str, tests: Tests, time_limit: float, memory_mb: int) -> Score:
    if not tests.source and not tests.exchanges:
        return None
    if tests.source:
        is_indented = re.match(r"\s*?^[ \t]+\S", code, re.MULTILINE)
        continues_stub = tests.entry_point and is_indented and f"def {tests.entry_point}(" not in code
        sources = [tests.stub + code] if continues_stub else [tests.stub, textwrap.dedent(code)]
        result = run_tests(sources, tests.source, tests.stub, tests.entry_point, time_limit, memory_mb)
        if result.exit_code:
            return TIMED_OUT if result.timed_out else 0.0
    for given, expected in tests.exchanges:
        result = run_python(textwrap.dedent(code), given, time_limit, memory_mb)
        words, wanted = result.stdout.split(), expected.split()
        if result.exit_code or len(words) != len(wanted) or not all(map(_matches, words, wanted)):
            return TIMED_OUT if result.timed_out else 0.0
    return 1.0


def _matches(word: str, expected: str) -> bool:
    if word != expected and re.fullmatch(r"-?\d+\.\d+", expected):
        with suppress(ValueError):
            return math.isclose(float(word), float(expected), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return word == expected
