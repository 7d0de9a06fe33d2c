"""Sends processes' statuses in one try, past any queue or spool.

This is for a launcher or a rank that speaks for a dead process, and for a process that ends after
`shutdown()`. These spans were never recorded, so `stats()` does not count them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterable

from opentelemetry.trace import StatusCode

from otel_torch._common import names
from otel_torch._common.attributes import clean_attributes
from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import Batch, FinishedSpan, ProcessResource
from otel_torch._common.status_file import Status
from otel_torch._common.status_span import TEMPLATE, status_span
from otel_torch._export.encoding.limits import Limits
from otel_torch._export.encoding.protobuf_encoder import ProtobufEncoder
from otel_torch._export.otlp.client import Client
from otel_torch._export.otlp.endpoint import Endpoint

_TIMEOUT_S = 2.0
_IDENTITY = (names.RUN_ID, names.RUN_ATTEMPT, names.RANK, names.WORLD_SIZE)


def send_statuses(endpoint: Endpoint, statuses: Iterable[Status]) -> None:
    """It says nothing if the backend is away: the processes have warned of that."""
    batches = [_batch(status) for status in statuses if status.resource.keys() >= {*_IDENTITY}]
    endpoint = dataclasses.replace(endpoint, timeout=min(endpoint.timeout, _TIMEOUT_S))
    with contextlib.closing(Client(endpoint)) as client:
        encoder = ProtobufEncoder(Limits.from_environment())
        documents = encoder.documents(batches, client.request_size, Pacer())
        if request := b"".join(document.content for document in documents):
            client.deliver(request, len(batches), wait=lambda _: False)


def _batch(status: Status) -> Batch:
    found, resource = status_span(status), dict(status.resource)
    identity = {key: resource[key] for key in _IDENTITY}
    shared = {**identity, names.NODE_ID: resource.pop(names.NODE_ID, 0)}
    run_id, attempt, rank, world_size = identity.values()
    source = ProcessResource(run_id, attempt, rank, world_size, clean_attributes(resource), shared)
    # Several ranks may send one status. It gets the same ids from each, so that a backend can tell.
    ids = hashlib.sha256(repr((resource, found)).encode()).hexdigest()
    span = FinishedSpan(TEMPLATE, int(ids[32:48], 16), 0, found.start, found.end)
    span = span._replace(attributes=clean_attributes(found.attributes))
    if found.error is not None:
        span = span._replace(status=StatusCode.ERROR, status_message=found.error)
    return Batch(source, int(ids[:32], 16), [span], status.slots.wall_offset)
