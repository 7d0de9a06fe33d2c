"""Watches a running job from a background thread."""
