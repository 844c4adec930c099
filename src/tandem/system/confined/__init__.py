"""What runs inside the sandbox. It starts once for each program, so it imports little."""
