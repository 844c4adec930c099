"""Guesses a sample's next tokens from its own text, to run in slots that a pass would leave idle.

The pass draws every position with that position's own key, and keeps the tokens up to the first wrong guess. So a
draft changes the number of passes, and never a bit of the result.
"""

from collections.abc import Sequence

LONGEST_DRAFT = 7
LONGEST_MATCH = 3
SEARCHED_TOKENS = 2048  # the latest ones, so that a pass's cost does not grow with the context


def draft(tokens: Sequence[int], length: int) -> list[int]:
    """Return up to `length` tokens: those that followed when the present ending last occurred."""
    text = "".join(map(chr, tokens[-SEARCHED_TOKENS:]))  # a character for each token, for `rfind`
    known = len(text)
    for _ in range(min(length, LONGEST_DRAFT)):
        for size in range(LONGEST_MATCH, 0, -1):
            if (start := text.rfind(text[-size:], 0, -1)) >= 0:
                text += text[start + size]
                break
    return [ord(character) for character in text[known:]]
