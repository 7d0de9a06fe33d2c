"""Sends one span to each destination for `otel-torch doctor`, and logs a warning for whatever is wrong.

Nothing is retried, spooled or left on disk. The span belongs to no run, so no report picks it up.
"""

from __future__ import annotations

import os
import secrets
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from otel_torch._common.faults import logger
from otel_torch._common.names import Kind
from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import Batch, FinishedSpan, ProcessResource, SpanTemplate
from otel_torch._config.settings import Settings
from otel_torch._export.counters import DELIVERED
from otel_torch._export.destinations import Destinations
from otel_torch._export.disk import SPOOL_FOLDER
from otel_torch._export.encoding.limits import Limits
from otel_torch._export.encoding.protobuf_encoder import ProtobufEncoder
from otel_torch._export.files import FileSink
from otel_torch._export.otlp.client import Client, RetryableError
from otel_torch._export.otlp.endpoint import Endpoint
from otel_torch._export.otlp.sink import OtlpSink
from otel_torch._export.spool_format import RELEASED

SERVICE = "otel-torch-doctor"


def probe_destinations(settings: Settings) -> Iterator[tuple[str, str]]:
    """Each destination's name, and what became of the span."""
    destinations = Destinations(settings)
    directory, batch = destinations.directory, _one_span()
    if not destinations.chosen:
        logger.warning("OTEL_TRACES_EXPORTER=none leaves no destination; unset it, or set an endpoint")
    for sink, _ in destinations.chosen:
        if isinstance(sink, OtlpSink):
            yield sink.name, _try_endpoint(sink.endpoint, batch)
            yield "spool", _try_directory(directory, "an outage may lose spans")
            for folder in sorted({path.parent for path in directory.glob(f"*/{SPOOL_FOLDER}/*{RELEASED}")}):
                logger.warning(
                    "spans wait in the spool; to send them: otel-torch send %s", shlex.quote(str(folder))
                )
        elif isinstance(sink, FileSink):
            yield sink.name, _try_directory(directory, "no spans will be saved")
        else:
            taken = any(spans and state == DELIVERED for spans, state in sink.write([batch], Pacer()))
            yield sink.name, "took one span" if taken else "failed"
        sink.close(time.monotonic() + 5)


def _one_span() -> Batch:
    now = time.time_ns()
    span = FinishedSpan(SpanTemplate("doctor", Kind.USER), secrets.randbits(63) + 1, 0, now - 1_000_000, now)
    return Batch(
        ProcessResource("", "", 0, 1, {"service.name": SERVICE}, {}), secrets.randbits(127) + 1, [span], 0
    )


def _try_endpoint(endpoint: Endpoint, batch: Batch) -> str:
    def give_up(error: RetryableError) -> bool:
        logger.warning("cannot deliver to %s (%s)", endpoint.url, error.problem)
        if not error.answered:
            logger.warning("check that a backend runs there and that this machine can reach it")
        return False

    client, where = Client(endpoint), f"{endpoint.url} by {endpoint.protocol}"
    (document,) = ProtobufEncoder(Limits()).documents([batch], client.request_size, Pacer())
    started = time.monotonic()
    outcome = client.deliver(document.content, document.spans, give_up)
    milliseconds = (time.monotonic() - started) * 1000
    client.close()
    for problem in outcome.problems.values() if outcome else ():
        logger.warning("%s says: %s", endpoint.url, problem)
    if not (outcome and outcome.counts[DELIVERED]):
        return f"{where}: failed"
    return f"{where}: took trace {batch.trace_id:032x} of service {SERVICE} in {milliseconds:.0f} ms"


def _try_directory(directory: Path, consequence: str) -> str:
    existing = next(path for path in (directory, *directory.parents) if os.path.exists(path))
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"\n")
    except OSError as error:
        logger.warning(
            "cannot write to %s (%s), so %s; set --directory to a place that you can write to",
            directory,
            error.strerror,
            consequence,
        )
        return f"{directory}: failed"
    return f"{directory}: can be written, {shutil.disk_usage(existing).free / 1e9:,.1f} GB free"
