"""Follows a job while it runs, for `otel-torch watch`."""
