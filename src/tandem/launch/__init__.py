"""Where a run's processes go, and how they start."""
