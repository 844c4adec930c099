"""Finds text that double quotes have changed: in TOML, YAML and Python alike, "\\boxed" starts with a backspace."""

import re

# A tab or a line feed may be meant, so those count only before the rest of a common LaTeX command.
LOST_BACKSLASH = re.compile(r"[\a\b\f\v\x1b]|\r(?=[a-z])|\t(?=ext|imes|heta|frac|ilde|riangle)|\n(?=eq\b|abla)")
QUOTING = "Put the text in 'single quotes' (in Python, a raw string), or double each backslash."
