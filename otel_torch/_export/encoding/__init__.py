"""Turns finished spans into OTLP protobuf, OTLP JSON or the SDK's objects."""
