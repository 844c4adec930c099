"""Moved to tandem.system.seeding."""

from tandem.system.seeding import seeded

__all__ = ["seeded"]
