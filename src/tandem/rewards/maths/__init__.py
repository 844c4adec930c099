"""Finds the final answer in a text, and compares it with a gold answer by math-verify."""
