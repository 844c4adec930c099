"""The calculator, and the rewards. Each completion is the list of an episode's messages."""

import re

Episode = list[dict[str, str]]


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return int(a) * int(b)


def correct(completions: list[Episode], answer: list[str], **kwargs: object) -> list[float]:
    """1 if the last number in the model's last message is the answer."""
    numbers = [re.findall(r"\d+", messages[-1]["content"].replace(",", "")) for messages in completions]
    return [float(found[-1:] == [right]) for found, right in zip(numbers, answer, strict=True)]


def called_rightly(completions: list[Episode], answer: list[str], **kwargs: object) -> list[float]:
    """1 if a call of the calculator gave the answer."""
    results = [[message["content"] for message in messages if message["role"] == "tool"] for messages in completions]
    return [float(right in found) for found, right in zip(results, answer, strict=True)]
