import re


def correct(completions: list[str], answer: list[str], **kwargs: object) -> list[float]:
    """1 if the last number in the completion is the answer. Any column of the data arrives by its name."""
    return [float(re.findall(r"\d+", text)[-1:] == [right]) for text, right in zip(completions, answer, strict=True)]
