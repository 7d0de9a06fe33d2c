"""Turns finished spans into answers. Nothing here imports torch."""
