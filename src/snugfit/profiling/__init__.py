"""Measuring a model one block at a time, with random weights."""
