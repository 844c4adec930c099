"""GRPO's mathematics, with TRL's names and formulas: pure functions on tensors."""
