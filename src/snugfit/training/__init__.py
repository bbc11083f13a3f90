"""The trainer, and what a long run needs around it: batches, checkpoints and process groups."""
