"""Tensors that stay on disk while they are cut and joined, and the files that hold them."""
