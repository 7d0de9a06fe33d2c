"""Our spans, taken out of OTLP documents and kept compactly, by trace and rank."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from sys import intern
from typing import Any

from otel_torch import _names
from otel_torch._analysis.files import MAX_NESTING, TOO_DEEP
from otel_torch._analysis.formats import SHAPE_ERRORS, Document, NotTraces

UNNAMED = "unnamed"
SERVER, CLIENT = 2, 3

_NO_ATTRIBUTES: Mapping[str, Any] = {}
# Lists of ranks are built in full, so a damaged number must not size them.
MAX_RANKS = 2**20
_IDENTITY = (_names.RUN_ID, _names.RUN_ATTEMPT, _names.WORLD_SIZE, _names.NODE_RANK, _names.LOCAL_RANK)


@dataclass(slots=True, eq=False)
class Span:
    name: str
    kind: str
    start: int
    end: int
    span_id: str
    parent_id: str
    step: int | None
    span_kind: int
    error: str | None
    attributes: Mapping[str, Any]  # without those that every span has

    def text(self, key: str) -> str:
        return str(self.attributes.get(key, ""))

    def number(self, key: str) -> int | None:
        return _whole(self.attributes.get(key))

    def texts(self, key: str) -> list[str]:
        value = self.attributes.get(key, [])
        if isinstance(value, str):
            # Jaeger stores an array as its JSON text.
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                return [value]
        return [str(item) for item in value] if isinstance(value, list) else [str(value)]


@dataclass(frozen=True, slots=True)
class Process:
    run_id: str
    attempt: str
    world_size: int
    machine: str
    service: str


@dataclass(slots=True, eq=False)
class Piece:
    """What one rank gave to one trace."""

    trace_id: str
    rank: int
    node_id: int | None
    process: Process
    spans: dict[str, Span] = field(default_factory=dict)  # by id, so that a span sent twice counts once


class SpanStore:
    """Gathers documents. Spans without `torch.kind` are another library's, and are only counted."""

    def __init__(self, run_id: str | None = None, steps: range | None = None) -> None:
        self.run_id, self.steps = run_id, steps
        self.pieces: dict[tuple[str, int], Piece] = {}
        self.runs_passed_over: set[str] = set()
        self.seen = 0
        self.foreign = 0
        self.outside_steps = 0
        self._processes: dict[Process, Process] = {}

    def add(self, document: Document) -> None:
        """Keep every sound span, then raise one of `SHAPE_ERRORS` if any was not."""
        problem = None
        for part in document["resourceSpans"]:
            resource = _decoded(part.get("resource", {}).get("attributes", ()))
            process = self._process(resource)
            if self.run_id is not None and process.run_id not in (self.run_id, UNNAMED):
                self.runs_passed_over.add(process.run_id)
                continue
            for scope in part["scopeSpans"]:
                self.seen += len(scope["spans"])
                for raw in scope["spans"]:
                    try:
                        self._add_span(raw, process, resource)
                    except SHAPE_ERRORS as error:
                        problem = problem or error
        if problem:
            raise problem

    def run_ids(self) -> list[str]:
        """Newest first, by their last span."""
        latest: dict[str, int] = {}
        for piece in self.pieces.values():
            end = max(span.end for span in piece.spans.values())
            if end > latest.get(piece.process.run_id, 0):
                latest[piece.process.run_id] = end
        return sorted(latest, key=lambda run_id: (run_id != UNNAMED, latest[run_id]), reverse=True)

    def _process(self, attributes: Mapping[str, Any]) -> Process:
        host, node = attributes.get("host.name"), attributes.get(_names.NODE_RANK, 0)
        process = Process(
            str(attributes.get(_names.RUN_ID, UNNAMED)),
            str(attributes.get(_names.RUN_ATTEMPT, "")),
            min(_whole(attributes.get(_names.WORLD_SIZE)) or 1, MAX_RANKS),
            f"node {node}" if host is None else str(host),
            str(attributes.get("service.name", "")),
        )
        return self._processes.setdefault(process, process)

    def _add_span(self, raw: dict[str, Any], process: Process, resource: Mapping[str, Any]) -> None:
        """Runs once for each span, so it is written for speed."""
        values = {item["key"]: item.get("value") for item in raw.get("attributes", ())}
        take = values.pop
        if (kind := take(_names.KIND, None)) is None:
            self.foreign += 1
            return
        if (step := take(_names.STEP, None)) is not None:
            step = int(step.get("intValue") or _value(step))
            if self.steps is not None and step not in self.steps:
                self.outside_steps += 1
                return
        rank = take(_names.RANK)
        rank = int(rank.get("intValue") or _value(rank))
        node_id = take(_names.NODE_ID, None)
        take(_names.CLOCK, None)
        start, end = int(raw["startTimeUnixNano"]), int(raw["endTimeUnixNano"])
        if not 0 < start <= end < 2**64:
            raise NotTraces(f"the span {str(raw.get('name'))[:40]!r} has impossible times")
        if not 0 <= rank < MAX_RANKS:
            raise NotTraces(f"{_names.RANK} is not between 0 and {MAX_RANKS - 1}")
        attributes = _NO_ATTRIBUTES
        if values:
            attributes = {intern(key): _value(value) for key, value in values.items()}
            if _names.RUN_ID in attributes:
                # An application's provider has its own resource, so only topmost spans name the run.
                if process.run_id == UNNAMED:
                    process = self._process({**resource, **attributes})
                for key in _IDENTITY:
                    attributes.pop(key, None)
        status = raw.get("status")
        span = Span(
            intern(raw.get("name", "")),
            intern(kind["stringValue"]),
            start,
            end,
            raw["spanId"].lower(),
            raw.get("parentSpanId", "").lower(),
            step,
            raw.get("kind", 1),
            str(status.get("message", "")) if status and status.get("code") == 2 else None,
            attributes,
        )
        trace_id = raw["traceId"].lower()
        if (piece := self.pieces.get((trace_id, rank))) is None:
            piece = Piece(intern(trace_id), rank, _whole(_value(node_id)), process)
            self.pieces[piece.trace_id, rank] = piece
        elif piece.process.run_id == UNNAMED:
            piece.process = process
        piece.spans[span.span_id] = span


def _decoded(items: Any, depth: int = 0) -> dict[str, Any]:
    return {item["key"]: _value(item.get("value"), depth) for item in items}


def _value(value: dict[str, Any] | None, depth: int = 0) -> Any:
    if not value:
        return ""
    if "intValue" in value:
        return int(value["intValue"])
    if "stringValue" in value:
        return intern(value["stringValue"])
    if depth >= MAX_NESTING:
        raise NotTraces(TOO_DEEP)
    if "arrayValue" in value:
        return [_value(item, depth + 1) for item in value["arrayValue"].get("values", ())]
    if "kvlistValue" in value:
        return _decoded(value["kvlistValue"].get("values", ()), depth + 1)
    if "doubleValue" in value:
        return float(value["doubleValue"])
    if "boolValue" in value:
        return value["boolValue"] is True
    return str(value.get("bytesValue", ""))


def _whole(value: Any) -> int | None:
    """A store may have turned a number into text or a float."""
    if value is None:
        return None
    try:
        number = int(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if abs(number) < 2**63 else None
