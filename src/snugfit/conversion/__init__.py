"""Other tools' formats: what `export` writes, and Megatron's checkpoints in both directions."""
