"""Writes train.jsonl and test.jsonl beside this file: a three-digit number times a two-digit one."""

import json
import random
from pathlib import Path
from typing import Any

PHRASINGS = {
    "train": ["What is {} times {}?", "Multiply {} by {}.", "Compute {} * {}.", "Find the product of {} and {}."],
    "test": [
        "How much is {} multiplied by {}?",
        "Work out {} x {}.",
        "Tell me the result of {} times {}.",
        "Calculate {} multiplied by {}.",
    ],
}
ROWS = {"train": 128, "test": 64}

# Without one worked exchange, a model this small never makes a call, and so has nothing to learn from.
CALL = {"type": "function", "function": {"name": "multiply", "arguments": {"a": 12, "b": 7}}}
EXAMPLE = [
    {"role": "user", "content": "What is 12 times 7?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "multiply", "content": "84"},
    {"role": "assistant", "content": "It is 84."},
]


def splits() -> dict[str, list[dict[str, Any]]]:
    """No two questions have the same pair of numbers."""
    rng = random.Random(0)
    pairs = iter(rng.sample([(a, b) for a in range(101, 1000) for b in range(11, 100)], sum(ROWS.values())))
    return {split: [row(rng.choice(PHRASINGS[split]), *next(pairs)) for _ in range(ROWS[split])] for split in ROWS}


def row(phrasing: str, a: int, b: int) -> dict[str, Any]:
    return {"prompt": [*EXAMPLE, {"role": "user", "content": phrasing.format(a, b)}], "answer": str(a * b)}


if __name__ == "__main__":
    for split, rows in splits().items():
        Path(__file__).with_name(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
