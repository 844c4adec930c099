"""Writes train.jsonl and test.jsonl beside this file: one-line functions to write, each with its tests."""

import json
import random
from pathlib import Path
from typing import Any

# The parameter, what the function is to return, and an expression that computes it. Each has a constant {k}.
PROBLEMS = [
    ("n", "n times {k}, plus 1", "n * {k} + 1"),
    ("n", "the remainder of n divided by {k}", "n % {k}"),
    ("n", "whether n is a multiple of {k}", "n % {k} == 0"),
    ("n", "the larger of n and {k}", "max(n, {k})"),
    ("n", "the square of n, minus {k}", "n * n - {k}"),
    ("text", "the first {k} characters of text", "text[:{k}]"),
    ("text", "the last {k} characters of text", "text[-{k}:]"),
    ("text", "text repeated {k} times", "text * {k}"),
    ("text", "whether text is longer than {k} characters", "len(text) > {k}"),
    ("numbers", "the sum of numbers, plus {k}", "sum(numbers) + {k}"),
    ("numbers", "a list of the numbers that are greater than {k}", "[n for n in numbers if n > {k}]"),
    ("numbers", "a list with each of the numbers multiplied by {k}", "[n * {k} for n in numbers]"),
    ("numbers", "how often {k} occurs in numbers", "numbers.count({k})"),
]
PHRASINGS = {
    "train": ["Write a Python function {} that returns {}.", "In Python, define {}. It should return {}."],
    "test": ["I need a Python function {} which gives back {}.", "Implement {} in Python, so that it returns {}."],
}
NAMES = {"train": ["solve", "compute", "f", "get_result"], "test": ["answer", "run", "g", "work_out"]}
CONSTANTS = {"train": [2, 3, 5, 6, 8, 9], "test": [4, 7]}
ROWS = {"train": 128, "test": 64}


def splits() -> dict[str, list[dict[str, Any]]]:
    """The held-out problems have other wordings, names and constants."""
    rng = random.Random(0)
    return {split: [row(rng, split, *PROBLEMS[n % len(PROBLEMS)]) for n in range(ROWS[split])] for split in ROWS}


def row(rng: random.Random, split: str, parameter: str, goal: str, expression: str) -> dict[str, Any]:
    name = rng.choice(NAMES[split])
    k = rng.choice(CONSTANTS[split])
    inputs = {
        "n": [1, k, 3 * k + 1],
        "text": ["a", "abcdefghij"[:k], "the quick brown fox"],
        "numbers": [[1], [k, 11, k, 0], [12, k + 1, k]],
    }
    results = [(given, eval(expression.format(k=k), {parameter: given})) for given in inputs[parameter]]
    question = rng.choice(PHRASINGS[split]).format(f"`{name}({parameter})`", goal.format(k=k))
    tests = [f"assert {name}({given!r}) == {result!r}" for given, result in results]
    return {"prompt": [{"role": "user", "content": question}], "tests": tests}


if __name__ == "__main__":
    for split, rows in splits().items():
        Path(__file__).with_name(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
