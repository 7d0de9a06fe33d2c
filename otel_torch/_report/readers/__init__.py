"""Turns files and backends into one Arrow table of spans."""
