"""Turns prompts into scored batches, on the lag schedule."""
