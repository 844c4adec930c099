"""What lets a run be killed at any moment and go on to the same result."""
