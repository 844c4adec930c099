"""Runs reward functions in processes of their own, where a deadline can stop them."""
