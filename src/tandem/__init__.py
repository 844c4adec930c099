"""Tandem trains language models with GRPO."""
