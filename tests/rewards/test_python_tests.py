import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.config.data import DataConfig
from tandem.config.rewards import RewardConfig
from tandem.data import open_rows
from tandem.errors import InputError
from tandem.rewards import code_tests, python_tests
from tandem.rewards.code_tests import find_code
from tandem.rewards.scorer import Reward

DOUBLE = "def double(x):\n    return 2 * x\n"
CASE = "import unittest\nclass T(unittest.TestCase):\n    def test(self): assert double(2) == 4\n"


def scores(answers, options=None, **row):
    return python_tests(answers, **options or {}, **{name: [cell] * len(answers) for name, cell in row.items()})


@pytest.mark.parametrize(
    ("answer", "prompt", "code"),
    [
        ("x = 1", "", "x = 1"),
        ("Here:\n```python\nx = 1\n```\nIt prints\n```\n1\n```", "", "x = 1\n"),
        ("Here: ```py\nx = 1```", "", "x = 1"),
        ("```\ndef f(): 1\n```\nor better\n```\ndef f(): 2\n```\nAs in\n```\nf()\n```", "", "def f(): 2\n"),
        ("```sh\nls\n```\n```python\nx = 1", "", "x = 1"),
        ("<think>```python\nx = 0\n```</think><answer>```python\nx = 1\n```</answer>", "", "x = 1\n"),
        ("<think>Perhaps\n```python\nx = 1\n```", "", ""),
        ("x = 1\n```\nThat is all.", "Code:\n```python\n", "x = 1\n"),
        ("So\n```python\nx = 1\n```", "Answer in a ```python block.", "x = 1\n"),
    ],
)
def test_which_code_counts(answer, prompt, code):
    assert find_code(answer, prompt, needs_definition=True) == code


def test_mbpp():
    right = "class Node:\n    def __init__(self, x): self.x, self.next = x, None\n"
    right += "def total(node): return node.x + total(node.next) if node else 0"
    row = {"test_setup_code": "root = Node(1)\r\nroot.next = Node(2)", "test_imports": ["from math import isclose"]}
    row["test_list"] = np.array(["assert isclose(total(root), 3)", "assert isinstance(root.next, Node)"])
    assert scores([right, right.replace("+", "*")], {"column": "test_list"}, **row) == [1, 0]


def test_humaneval_takes_its_helpers_from_the_prompt():
    prompt = 'def encode(x):\n    return x + 1\n\n\ndef decode(x):\n    """Undo encode."""\n'
    row = {"prompts": prompt, "entry_point": "decode", "test": "def check(f):\n    assert f(encode(4)) == 4"}
    answers = ["    import math\n    return x - 1", "```python\ndef decode(x): return encode(x) - 2\n```"]
    answers += ["    return x", "def encode(x): return x\ndecode = encode"]
    assert scores(answers, {"column": "test"}, **row) == [1, 1, 0, 0]


def test_apps():
    cell = json.dumps({"inputs": ["1 2\n", ["3 4"]], "outputs": ["3 0.5000000\n", ["7", "0.75"]]})
    right = "a, b = map(int, input().split())\nprint(a + b, a / b)"
    answers = [right, right + "\nexit(1)", right + "\nprint(0)", "print(3, 0.5)", right.replace("a / b", "'nan'")]
    assert scores(answers, tests=cell) == [1, 0, 0, 0, 0]

    cell = '{"fn_name": "pair", "inputs": [[1], [%s]], "outputs": [[[1, 1]], [%s, %s]]}' % (("9" * 5000,) * 3)
    answers = ["def pair(x): return x, x", "class Solution:\n    def pair(self, x) -> List[int]: return [x, x]"]
    assert scores([*answers, "def pair(x): return 1, 1"], tests=cell) == [1, 1, 0]
    assert scores(["pass"], tests="") == [None]


def test_codecontests_in_a_run(make_groups, score):
    columns = {
        "public_tests": [{"input": ["1\n"], "output": ["2\n"]}],
        "private_tests": [{"input": ["2\n"], "output": ["4\n"]}],
        "generated_tests": [{"input": [], "output": []}],
    }
    groups = make_groups(["print(2 * int(input()))", "print(2)"], time_limit=[{"seconds": 2}], **columns)
    assert score(groups, RewardConfig(function="python_tests", args={"column": list(columns)}))[0] == [1, 0]


@pytest.mark.parametrize(
    "tests",
    [
        "from solution import double\ndef test_it():\n    assert double(2) == 4",
        "class TestIt:\n    def test_it(self): assert double(2) == 4",
        CASE + "unittest.main()",
        json.dumps(["assert double(2) == 4"]),
        ["double(2) == 4"],
        "async def test_it(): assert double(2) == 4",
        "def test_it(): assert double(2) == 4\ntry: test_it()\nexcept Exception: print('failed')\nexit()",
        CASE + "    def setUp(self): super(T, self).setUp()",
        CASE + "unittest.TextTestRunner().run(T('test'))",
        CASE.replace("def", "async def"),
    ],
)
def test_tests_that_are_only_defined_are_run(tests):
    main = "if __name__ == '__main__':\n    input()"
    assert scores([DOUBLE + main, "double = abs"], tests=tests) == [1, 0]


def test_a_test_that_has_passed_is_not_run_again():
    tests = CASE.replace("double(2) == 4", "count() == 1") + "def test_it(): assert count() == 0\n"
    tests += "test_it()\nunittest.main()"
    assert scores(["import itertools\ncount = itertools.count().__next__"], tests=tests) == [1]


def test_an_answers_coroutines_can_be_awaited():
    tests = "async def test_it(): assert await double(2) == 4"
    assert scores(["async " + DOUBLE, "async def double(x): return x"], tests=tests) == [1, 0]


@pytest.mark.parametrize("name", ["solution", "sum"])
def test_apps_calls_the_answers_function_whatever_its_name(name):
    cell = {"fn_name": name, "inputs": [[[1, 2]]], "outputs": [3]}
    assert scores([f"def {name}(x): return x[0] + x[1]", "pass"], tests=cell) == [1, 0]


def test_what_crosses_between_the_tests_and_the_code():
    code = """
import collections, datetime, decimal, fractions, re
import numpy as np
def same(x): return x
def sort(items): items.sort()
def apply(function, items): yield from map(function, items)
def fail(): raise KeyError("k")
def others(): return collections.Counter("aab"), np.int64(1), np.arange(2), re.match("a", "a"), re.match("a", "b")
"""
    tests = """
import datetime, decimal, fractions
for value in (decimal.Decimal("1.5"), fractions.Fraction(1, 3), 1j, datetime.date(2020, 1, 2), range(3), object()):
    assert same(value) == value
items = [2, 1]
sort(items)
assert items == [1, 2] and list(apply(lambda x: -x, iter(items))) == [-1, -2]
counts, one, array, match, nothing = others()
assert counts == {"a": 2, "b": 1} and one == 1 and (array == [0, 1]).all() and match.group() == "a" and not nothing
try:
    fail()
    assert False
except KeyError:
    pass
"""
    assert scores([code], tests=tests) == [1]


atoms = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.binary()
)
values = st.recursive(
    atoms, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(atoms, inner) | st.sets(atoms)
)


@settings(max_examples=10)
@given(st.lists(values, min_size=5))
def test_plain_values_keep_their_types(sent):
    tests = f"for value in {sent!a}:\n    assert same(value) == value and type(same(value)) is type(value)"
    assert scores(["def same(x): return x"], tests=tests) == [1]


def test_code_that_never_ends_scores_0_and_is_counted(make_groups, score):
    hangs = "import time; time.sleep(10)"
    assert scores([hangs], {"time_limit": 0.5}, tests="assert double(1) == 2") == [0]
    groups = make_groups([hangs, DOUBLE, "pass"], tests=["assert double(1) == 2"])
    rewards, metrics = score(groups, Reward(partial(python_tests, time_limit=0.5), on_timeout=-1))
    assert (rewards, metrics) == ([-1, 1, 0], {"rewards/python_tests/timeouts": 1})


def test_equal_programs_run_once(monkeypatch):
    ran = []
    monkeypatch.setattr(code_tests, "_score", lambda code, *_: ran.append(code) or 1.0)
    assert scores([f"So:\n```\n{DOUBLE}```", DOUBLE, "pass"], tests="assert double") == [1, 1, 1]
    assert sorted(ran) == [DOUBLE, "pass"]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("assert (", "not valid Python"),
        ("print(f(1) == 2)", "check nothing"),
        ("def main(): assert f(1) == 2", "check nothing"),
        ("def check(f): assert f()", "`entry_point`"),
        ({"inputs": ["1"], "outputs": []}, "as many of each"),
        ({"fn_name": "f", "inputs": [[1], [2]], "outputs": [1]}, "as many of each"),
        ({"fn_name": "f"}, "as many of each"),
        ({"inputs": ["1"], "outputs": 1}, "as many of each"),
    ],
)
def test_tests_that_cannot_work_are_refused_before_the_run(open_scorer, cell, message):
    rows = open_rows([{"prompt": "a", "tests": cell}], DataConfig(), "train")
    with pytest.raises(InputError, match=f"cannot read the tests in .*{message}"):
        open_scorer(RewardConfig(function="python_tests")).check_data(rows)


@pytest.mark.slow
def test_it_agrees_with_humanevals_own_checker():
    """On each published solution, and on every fourth with its last line replaced."""
    from human_eval.data import read_problems

    problems = list(read_problems().values())
    answers = [problem["canonical_solution"] for problem in problems]
    answers += [answer.rstrip().rpartition("\n")[0] + "\n    return 1\n" for answer in answers[::4]]
    problems += problems[::4]
    found = python_tests(answers, column="test", **{name: [one[name] for one in problems] for name in problems[0]})
    assert found[:164] == [1] * 164 and 0 in found
    assert found[164:] == humanevals_verdicts(problems[164:], answers[164:])


def humanevals_verdicts(problems, answers):
    """Its checker forks for each answer, so it gets a small process of its own."""
    script = """
import json, sys
from human_eval.execution import check_correctness
print([int(check_correctness(*pair, timeout=30)["passed"]) for pair in json.load(sys.stdin)])
"""
    pairs = json.dumps(list(zip(problems, answers, strict=True)))
    return json.loads(
        subprocess.run([sys.executable, "-c", script], input=pairs, text=True, stdout=subprocess.PIPE).stdout
    )
