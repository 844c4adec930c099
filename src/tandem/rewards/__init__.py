"""The built-in rewards, by their config names. They follow TRL's convention and work there too."""

from tandem.rewards.builtin import exact_match, length_penalty, math_answer, regex, think_answer_format

__all__ = ["exact_match", "length_penalty", "math_answer", "regex", "think_answer_format"]
