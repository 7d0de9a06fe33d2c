"""Tracing for the workers of a Ray cluster that is already running, where `otel-torch run` cannot reach."""

from __future__ import annotations

from otel_torch._bootstrap import automatic

__all__ = ["setup"]


def setup() -> None:
    """Name this as the `worker_process_setup_hook` of a job's runtime environment.

    Settings come from the `OTEL_*` variables. A worker that never imports torch is left as it is.
    """
    automatic.begin()
