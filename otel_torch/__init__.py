"""OpenTelemetry tracing for PyTorch."""
