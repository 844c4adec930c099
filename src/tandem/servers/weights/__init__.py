"""The ways in which weights reach servers."""
