"""The built-in rewards, by their config names. They follow TRL's convention and work there too."""

from tandem.rewards.builtin import exact_match, length_penalty, math_answer, regex, think_answer_format
from tandem.rewards.code_tests import python_tests
from tandem.rewards.llm_judge import judge

__all__ = ["exact_match", "judge", "length_penalty", "math_answer", "python_tests", "regex", "think_answer_format"]
