"""A traced process's word to the `otel-torch run` that launched it."""

from __future__ import annotations

import contextlib
import os

# Names an empty file, which a process that traces writes to.
MARKER_VARIABLE = "_OTEL_TORCH_MARKER"


def report_tracing() -> None:
    # The file is missing on another machine, and is not ours to create there.
    if path := os.environ.get(MARKER_VARIABLE):
        with contextlib.suppress(OSError), open(path, "r+b") as marker:
            marker.write(b"1")
