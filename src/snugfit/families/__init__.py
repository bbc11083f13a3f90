"""What a model is made of, read from its config: one file for each family, and no PyTorch."""
