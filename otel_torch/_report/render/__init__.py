"""Puts an analysis into words, tables and files."""
