"""One module for each command: its options in, its result and a summary out."""
