"""What any program needs of the operating system: signals, threads, files, child processes and the terminal."""
