"""Moved to keys.py."""

from tandem.config.keys import leaves

__all__ = ["leaves"]
