"""Decoding, scoring, and comparing one model with another."""
