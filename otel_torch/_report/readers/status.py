"""Reads a process's status file as the span that the process would have sent."""

from __future__ import annotations

import contextlib
from pathlib import Path

from otel_torch._common import names, status_file
from otel_torch._common.names import Kind, Outcome
from otel_torch._common.status_span import NAME, status_span
from otel_torch._report.readers.formats import SHAPE_ERRORS, Document
from otel_torch._report.readers.made_spans import span_document


def is_status_file(path: Path) -> bool:
    return path.name.startswith("rank") and path.suffix == status_file.SUFFIX


def is_of_live_process(path: Path) -> bool:
    with contextlib.suppress(OSError, *SHAPE_ERRORS):
        if is_status_file(path):
            outcome = status_span(status_file.read(path)).attributes[names.PROCESS_OUTCOME]
            return outcome in (Outcome.RUNNING, Outcome.FROZEN)
    return False


def as_document(status: status_file.Status) -> Document:
    found, resource = status_span(status), dict(status.resource)
    own = {names.NODE_ID: resource.pop(names.NODE_ID, 0)}
    identity = {key: resource[key] for key in (names.RANK, names.RUN_ID, names.RUN_ATTEMPT, names.WORLD_SIZE)}
    attributes = {**found.attributes, **own, **identity, names.KIND: Kind.PROCESS, names.CLOCK: "host"}
    times = found.start + status.slots.wall_offset, found.end + status.slots.wall_offset
    return span_document(resource, NAME, times, attributes, found.error)
