"""Turns saved trace files and spool files back into OTLP requests, for `otel-torch send`."""

from __future__ import annotations

import base64
import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import DecodeError
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from otel_torch._export.encoding.non_finite import replace_non_finite
from otel_torch._export.spool_format import OWNED, RELEASED, DamagedSpool, mark_sent, read_records
from otel_torch._report.readers.errors import OnProblem, SourceError
from otel_torch._report.readers.files import numbered_documents
from otel_torch._report.readers.formats import SHAPE_ERRORS, shape_problem

_ID_SIZES = {"traceId": 16, "spanId": 8, "parentSpanId": 8}


class SavedRequest(NamedTuple):
    request: bytes
    spans: int
    mark_sent: Callable[[], None] = lambda: None


def is_spool(path: Path) -> bool:
    return path.suffix in (OWNED, RELEASED)


def from_trace_file(path: Path, size: int, on_problem: OnProblem) -> Iterator[SavedRequest]:
    """Lines are joined into requests of about `size` bytes, since a slow job writes many short ones."""
    request, spans = b"", 0
    for line, document in numbered_documents(path, on_problem):
        try:
            data = _message(document)
        except (ParseError, RecursionError) as error:
            # The parser names every enclosing field first.
            innermost = str(error).rpartition("Failed to parse ")[2].rstrip(".")
            on_problem(SourceError(path, f"not OTLP: {innermost[:200]}", line))
        except SHAPE_ERRORS as error:
            on_problem(SourceError(path, shape_problem(error), line))
        else:
            replace_non_finite(data)
            request += data.SerializeToString()
            spans += sum(len(scope.spans) for part in data.resource_spans for scope in part.scope_spans)
        if spans and len(request) >= size:
            yield SavedRequest(request, spans)
            request, spans = b"", 0
    if spans:
        yield SavedRequest(request, spans)


def from_spool_file(path: Path, on_problem: OnProblem) -> Iterator[SavedRequest]:
    try:
        for record in read_records(path):
            if record.request is not None:
                mark = functools.partial(_try_to_mark, path, record.offset)
                yield SavedRequest(_without_non_finite(record.request, record.offset), record.spans, mark)
        # A file that is still owned may yet be appended to.
        if path.suffix == RELEASED and all(record.request is None for record in read_records(path)):
            with contextlib.suppress(OSError):
                path.unlink()
    except FileNotFoundError:
        pass  # a running job has taken it
    except (OSError, DamagedSpool) as error:
        on_problem(SourceError(path, getattr(error, "strerror", None) or str(error)))


def _without_non_finite(request: bytes, offset: int) -> bytes:
    try:
        data = TracesData.FromString(request)
    except DecodeError:
        raise DamagedSpool(f"damaged at byte {offset}") from None
    replace_non_finite(data)
    return data.SerializeToString()


def _try_to_mark(path: Path, offset: int) -> None:
    """A spool on a read-only disk can still be sent."""
    with contextlib.suppress(OSError):
        mark_sent(path, offset)


def _message(document: dict[str, Any]) -> TracesData:
    """OTLP's JSON has ids in hex, where protobuf's parser wants base64."""
    for part in document["resourceSpans"]:
        for scope in part["scopeSpans"]:
            for span in scope["spans"]:
                for holder in (span, *(span.get("links") or ())):
                    for key, size in _ID_SIZES.items():
                        if text := holder.get(key):
                            holder[key] = _base64_id(key, text, size)
    return ParseDict(document, TracesData(), ignore_unknown_fields=True)


def _base64_id(key: str, text: str, size: int) -> str:
    with contextlib.suppress(ValueError):
        if len(raw := bytes.fromhex(text)) == size:
            return base64.b64encode(raw).decode()
    raise ValueError(f"{key} {text[:40]!r} is not {size} bytes in hex")
