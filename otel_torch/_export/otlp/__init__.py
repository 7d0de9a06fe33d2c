"""Sends spans to a backend by OTLP, over HTTP or gRPC."""
