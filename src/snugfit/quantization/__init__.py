"""Choosing codes and scales for a model's weights."""
