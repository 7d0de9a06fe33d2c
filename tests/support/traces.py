"""Reads exported spans into one plain form, without the product's own readers."""

import gzip
import json
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(eq=False)
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str  # empty for a root
    start: int
    end: int
    attributes: dict
    resource: dict
    span_kind: int  # as in OTLP: 1 internal, 2 server, 3 client
    error: str | None
    events: list  # (name, attributes)
    links: list  # (trace id, span id)
    parent: "Span | None" = field(default=None, repr=False)
    children: list = field(default_factory=list, repr=False)

    def __getitem__(self, key):
        return self.attributes[key]

    @property
    def kind(self):
        return self.attributes.get("torch.kind")

    @property
    def ms(self):
        return (self.end - self.start) / 1e6

    def tree(self):
        """Names by start time, as in `step(rank 0(data, forward))`."""
        inner = ", ".join(child.tree() for child in self.children)
        return f"{self.name}({inner})" if inner else self.name


class Spans(list):
    """Spans in order of start, joined to their parents."""

    @classmethod
    def joined(cls, spans):
        spans = cls(sorted(spans, key=lambda span: (span.start, -span.end)))
        by_id = {(span.trace_id, span.span_id): span for span in spans}
        assert len(by_id) == len(spans), "a span id was sent twice"
        for span in spans:
            span.parent = by_id.get((span.trace_id, span.parent_id))
            if span.parent:
                span.parent.children.append(span)
        return spans

    def named(self, name):
        return Spans(span for span in self if span.name == name)

    def of_kind(self, kind):
        return Spans(span for span in self if span.kind == kind)

    def one(self, name):
        (span,) = self.named(name)
        return span

    def trees(self):
        return [span.tree() for span in self if span.parent is None]


def _value(value):
    ((kind, content),) = value.items()
    if kind == "arrayValue":
        return [_value(item) for item in content.get("values", [])]
    return {"intValue": int, "doubleValue": float}.get(kind, lambda same: same)(content)


def _attributes(holder):
    return {item["key"]: _value(item["value"]) for item in holder.get("attributes", [])}


def from_otlp_json(documents):
    return Spans.joined(
        Span(
            span["name"],
            span["traceId"],
            span["spanId"],
            span.get("parentSpanId", ""),
            int(span["startTimeUnixNano"]),
            int(span["endTimeUnixNano"]),
            _attributes(span),
            _attributes(resource["resource"]),
            span.get("kind", 0),
            span["status"].get("message", "") if span.get("status", {}).get("code") == 2 else None,
            [(event["name"], _attributes(event)) for event in span.get("events", [])],
            [(link["traceId"], link["spanId"]) for link in span.get("links", [])],
        )
        for document in documents
        for resource in document["resourceSpans"]
        for scope in resource["scopeSpans"]
        for span in scope["spans"]
    )


def read_directory(directory):
    """Every span in the trace files under `directory`. A line still being written is passed over."""
    lines = []
    for path in Path(directory).rglob("*.jsonl*"):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        lines += content.split(b"\n")[:-1]
    return from_otlp_json(map(json.loads, lines))


def from_sdk(spans):
    """From the SDK's spans, as an `InMemorySpanExporter` holds them."""
    return Spans.joined(
        Span(
            span.name,
            f"{span.context.trace_id:032x}",
            f"{span.context.span_id:016x}",
            f"{span.parent.span_id:016x}" if span.parent else "",
            span.start_time,
            span.end_time,
            {
                key: list(value) if isinstance(value, tuple) else value
                for key, value in span.attributes.items()
            },
            dict(span.resource.attributes),
            span.kind.value + 1,
            None if span.status.is_ok else span.status.description or "",
            [(event.name, dict(event.attributes)) for event in span.events],
            [(f"{link.context.trace_id:032x}", f"{link.context.span_id:016x}") for link in span.links],
        )
        for span in spans
    )
