"""Starts tracing in a process that did not call us: `otel-torch run`, the instrumentor and notebooks."""
