"""Fit a language model to the hardware you have."""
