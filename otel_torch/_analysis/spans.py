"""Our spans, taken out of OTLP documents and kept compactly, by trace and rank."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from sys import intern
from typing import Any

from otel_torch import _names
from otel_torch._analysis.files import MAX_NESTING, TOO_DEEP
from otel_torch._analysis.formats import SHAPE_ERRORS, Document, NotTraces

UNNAMED = "unnamed"

_SERVER = 2
_LIMIT = 2**63
_NOTHING: Mapping[str, Any] = {}
_ON_EVERY_SPAN = frozenset((_names.KIND, _names.RANK, _names.STEP, _names.NODE_ID, _names.CLOCK))
# Lists of ranks are built in full, so a damaged number must not size them.
MAX_RANKS = 2**20
_IDENTITY = {_names.RUN_ID, _names.RUN_ATTEMPT, _names.WORLD_SIZE, _names.NODE_RANK, _names.LOCAL_RANK}
_KNOWN_FROM_THE_RESOURCE = _ON_EVERY_SPAN | _IDENTITY


@dataclass(slots=True, eq=False)
class Span:
    name: str
    kind: str
    start: int
    end: int
    span_id: int
    parent_id: int
    step: int | None
    is_server: bool
    error: str | None
    attributes: Mapping[str, Any]  # without those that every span has

    def text(self, key: str) -> str:
        return str(self.attributes.get(key, ""))

    def number(self, key: str) -> int | None:
        value = self.attributes.get(key)
        return value if type(value) is int and -_LIMIT < value < _LIMIT else _whole(value)

    def items(self, key: str) -> list[Any]:
        value = self.attributes.get(key, [])
        if isinstance(value, str):
            # Jaeger stores an array as its JSON text.
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        return value if isinstance(value, list) else [value]

    def texts(self, key: str) -> list[str]:
        return [str(item) for item in self.items(key)]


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
    start: int
    end: int
    spans: dict[int, Span] = field(default_factory=dict)  # by id, so that a span sent twice counts once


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
                for raw in scope["spans"]:
                    self.seen += 1
                    try:
                        self._add_span(raw, process, resource)
                    except SHAPE_ERRORS as error:
                        problem = problem or error
        if problem:
            raise problem

    def run_ends(self) -> dict[str, int]:
        """When each run's last span ended, newest run first."""
        ends: dict[str, int] = {}
        for piece in self.pieces.values():
            ends[piece.process.run_id] = max(piece.end, ends.get(piece.process.run_id, 0))
        return dict(sorted(ends.items(), key=lambda run: (run[0] != UNNAMED, run[1]), reverse=True))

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
        kind = rank = step = node_id = None
        attributes: dict[str, Any] = {}
        known = _ON_EVERY_SPAN if process.run_id == UNNAMED else _KNOWN_FROM_THE_RESOURCE
        for item in raw.get("attributes", ()):
            if (key := item["key"]) not in known:
                value = item.get("value", _NOTHING)
                if "intValue" in value:
                    attributes[intern(key)] = int(value["intValue"])
                elif "stringValue" in value:
                    attributes[intern(key)] = intern(value["stringValue"])
                else:
                    attributes[intern(key)] = _value(value)
            elif key == _names.KIND:
                kind = intern(item["value"]["stringValue"])
            elif key == _names.RANK:
                rank = int(item["value"].get("intValue") or _value(item["value"]))
            elif key == _names.STEP:
                step = int(item["value"].get("intValue") or _value(item["value"]))
            elif key == _names.NODE_ID:
                node_id = item["value"]
        if kind is None:
            self.foreign += 1
            return
        if step is not None and not -_LIMIT <= step < _LIMIT:
            raise NotTraces(f"{_names.STEP} does not fit in 64 bits")
        if self.steps is not None and step is not None and step not in self.steps:
            self.outside_steps += 1
            return
        start, end = int(raw["startTimeUnixNano"]), int(raw["endTimeUnixNano"])
        if not 0 < start <= end < 2**64:
            raise NotTraces(f"the span {str(raw.get('name'))[:40]!r} has impossible times")
        if rank is None or not 0 <= rank < MAX_RANKS:
            raise NotTraces(f"{_names.RANK} is missing, or not between 0 and {MAX_RANKS - 1}")
        if _names.RUN_ID in attributes:
            # An application's provider has its own resource, so only topmost spans name the run.
            process = self._process({**resource, **attributes})
            attributes = {key: value for key, value in attributes.items() if key not in _IDENTITY}
        status, span_id = raw.get("status"), int(raw["spanId"], 16)
        span = Span(
            intern(raw.get("name", "")),
            kind,
            start,
            end,
            span_id,
            int(raw.get("parentSpanId") or "0", 16),
            step,
            raw.get("kind") == _SERVER,
            str(status.get("message", "")) if status and status.get("code") == 2 else None,
            attributes or _NOTHING,
        )
        key = raw["traceId"].lower(), rank
        if (piece := self.pieces.get(key)) is None:
            piece = Piece(intern(key[0]), rank, _whole(_value(node_id)), process, start, end)
            self.pieces[piece.trace_id, rank] = piece
        elif piece.process is not process and piece.process.run_id == UNNAMED:
            piece.process = process
        if start < piece.start:
            piece.start = start
        if end > piece.end:
            piece.end = end
        piece.spans[span_id] = span


def newest_run(documents: Iterable[Document]) -> tuple[int, str] | None:
    """When the newest of our spans in a sample ended, and its run. Damage is left for the real reading."""
    sample = SpanStore()
    for document in documents:
        with contextlib.suppress(*SHAPE_ERRORS):
            sample.add(document)
    return next(((end, run_id) for run_id, end in sample.run_ends().items() if run_id != UNNAMED), None)


def _decoded(items: Any, depth: int = 0) -> dict[str, Any]:
    return {item["key"]: _value(item.get("value"), depth) for item in items}


def _value(value: Mapping[str, Any] | None, depth: int = 0) -> Any:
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
    return number if abs(number) < _LIMIT else None
