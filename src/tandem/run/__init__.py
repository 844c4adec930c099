"""One run: the loop, the session that builds its parts, evaluation, the run folder and checkpoints."""
