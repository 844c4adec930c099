"""Writes train.jsonl and test.jsonl beside this file: word problems that add two-digit numbers."""

import json
import random
from pathlib import Path

NAMES = ["Ada", "Ben", "Chen", "Dara", "Eli", "Femi", "Gita", "Hugo", "Ines", "Jon", "Kira", "Luis"]
THINGS = ["apples", "books", "coins", "marbles", "pencils", "shells", "stamps", "stickers"]
GAINS = ["buys {} more", "finds {} more", "gets {} more", "is given {} more"]
TRAIN_ROWS, TEST_ROWS = 600, 128


def splits() -> dict[str, list[dict[str, str]]]:
    """No two problems use the same pair of numbers, so no held-out sum is seen in training."""
    rng = random.Random(0)
    pairs = [(large, small) for large in range(11, 60) for small in range(10, large)]
    rows = [problem(rng, *rng.sample(pair, 2)) for pair in rng.sample(pairs, TRAIN_ROWS + TEST_ROWS)]
    return {"train": rows[:TRAIN_ROWS], "test": rows[TRAIN_ROWS:]}


def problem(rng: random.Random, start: int, change: int) -> dict[str, str]:
    name, things, event = rng.choice(NAMES), rng.choice(THINGS), rng.choice(GAINS).format(change)
    return {
        "prompt": f"{name} has {start} {things} and {event}. How many {things} does {name} have now?",
        "answer": str(start + change),
    }


if __name__ == "__main__":
    for split, rows in splits().items():
        Path(__file__).with_name(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
