"""Both encoders are held to the stock one, on any spans at all."""

import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event as SdkEvent
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import Batch, Event, Link, ProcessResource, SpanTemplate, Stream, all_attributes
from otel_torch._common.version import __version__
from otel_torch._export.encoding.json_encoder import JsonEncoder
from otel_torch._export.encoding.limits import Limits
from otel_torch._export.encoding.protobuf_encoder import ProtobufEncoder
from otel_torch._export.encoding.sdk_spans import readable_span
from tests.export.batches import change, span, step, steps
from tests.support.otlp_server import as_otlp_json

texts = st.text(max_size=8) | st.sampled_from(['"\\\n\u2028%s{}', "é" * 300])
edges = [sign * 2**bits + delta for bits in range(0, 63, 7) for delta in (-1, 0) for sign in (1, -1)]
finite = st.floats(allow_nan=False, allow_infinity=False)
scalars = (texts, st.booleans(), st.integers(-(2**63), 2**63 - 1) | st.sampled_from(edges), finite)
values = st.one_of(*scalars, *(st.lists(scalar, max_size=3).map(tuple) for scalar in scalars))
keys = st.sampled_from(["a", "b", "torch.kind", "torch.clock", "torch.device.queue_ns"]) | st.text(min_size=1)
attributes = st.dictionaries(keys, values, max_size=3)
times, span_ids, trace_ids = st.integers(1, 2**61), st.integers(1, 2**64 - 1), st.integers(1, 2**128 - 1)
templates = st.builds(SpanTemplate, texts, texts, attributes, st.sampled_from(trace.SpanKind))
sources = st.builds(ProcessResource, texts, texts, st.just(0), st.just(1), attributes, attributes)
rare_fields = {
    "attributes": attributes,
    "parent_id": span_ids,
    "stream": st.builds(Stream, texts, st.integers(0, 2**40)),
    "events": st.lists(st.builds(Event, texts, times, attributes), max_size=2),
    "links": st.lists(st.builds(Link, trace_ids, span_ids, attributes), max_size=2),
    "status": st.sampled_from(trace.StatusCode),
}


@st.composite
def batch_lists(draw):
    """Templates and sources recur, so that cached parts are used again in other company."""
    some_templates, some_sources = (
        st.sampled_from(draw(st.lists(s, min_size=1, max_size=2))) for s in (templates, sources)
    )
    usual = {"template": some_templates, "span_id": span_ids, "status_message": texts}
    usual |= dict.fromkeys(("start", "end", "host_start", "host_end"), times)
    spans = st.lists(
        st.fixed_dictionaries(usual, optional=rare_fields).map(lambda f: span(**f)), min_size=1, max_size=3
    )
    return draw(
        st.lists(st.builds(Batch, some_sources, trace_ids, spans, times, attributes), min_size=1, max_size=3)
    )


def stock_span(data, batch):
    def context(span_id, trace_id=batch.trace_id):
        return trace.SpanContext(trace_id, span_id, is_remote=False)

    return ReadableSpan(
        data.template.name,
        context(data.span_id),
        context(data.parent_id) if data.parent_id else None,
        Resource(batch.source.resource),
        all_attributes(data, batch),
        [SdkEvent(event.name, event.attributes, event.time + batch.wall_offset) for event in data.events],
        [trace.Link(context(link.span_id, link.trace_id), link.attributes) for link in data.links],
        data.template.span_kind,
        status=trace.Status(
            data.status, data.status_message if data.status is trace.StatusCode.ERROR else None
        ),
        start_time=data.start + batch.wall_offset,
        end_time=data.end + batch.wall_offset,
        instrumentation_scope=InstrumentationScope("otel_torch", __version__),
    )


def plain(value):
    """JSON without what a decoder cannot tell apart: defaults, and the order of attributes.

    Flags go too. We leave them unset, which OTLP reads as not knowing whether the parent is remote.
    """
    if isinstance(value, list):
        items = [plain(item) for item in value]
        return sorted(items, key=lambda item: item["key"]) if items and "key" in items[0] else items
    if not isinstance(value, dict):
        return value
    cleaned = {key: plain(item) for key, item in value.items() if key != "flags"}
    return {
        key: item for key, item in cleaned.items() if key.endswith("Value") or item not in ("", [], {}, 0)
    }


def decoded(documents):
    return [
        plain({"resource": part.get("resource", {}), "scope": scope["scope"], **one})
        for document in documents
        for part in document["resourceSpans"]
        for scope in part["scopeSpans"]
        for one in scope["spans"]
    ]


def strict_json(line):
    return json.loads(line, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def by_ours(batches, limits):
    """What each encoder's output decodes to."""
    lines, requests = (
        kind(limits).documents(batches, 1000, Pacer()) for kind in (JsonEncoder, ProtobufEncoder)
    )
    return (
        decoded(strict_json(line.content) for line in lines),
        decoded(as_otlp_json(ExportTraceServiceRequest.FromString(request.content)) for request in requests),
    )


def by_stock(sdk_spans):
    return decoded(as_otlp_json(encode_spans([sdk_span])) for sdk_span in sdk_spans)


@given(batch_lists())
@settings(max_examples=150, suppress_health_check=list(HealthCheck))
def test_both_encoders_give_the_stock_encoders_spans(batches):
    expected = by_stock(stock_span(data, batch) for batch in batches for data in batch.spans)
    assert by_ours(batches, Limits()) == (expected, expected)


@given(batch_lists(), st.builds(Limits, st.integers(0, 12), *[st.integers(0, 2)] * 6))
@settings(suppress_health_check=list(HealthCheck))
def test_limits_cut_files_requests_and_exporters_spans_alike(batches, limits):
    expected = by_stock(
        readable_span(data, batch, Resource(batch.source.resource), limits)
        for batch in batches
        for data in batch.spans
    )
    assert by_ours(batches, limits) == (expected, expected)


@given(st.lists(st.floats(), min_size=1, max_size=3))
def test_a_float_is_a_double_only_if_its_whole_attribute_is_finite(numbers):
    batch = step(0, spans=1)
    batch.spans = [span(attributes={"a": tuple(numbers)})]
    kind = "doubleValue" if all(map(math.isfinite, numbers)) else "stringValue"
    for (one,) in by_ours([batch], Limits()):
        items = one["attributes"][0]["value"]["arrayValue"]["values"]
        assert [repr(float(item[kind])) for item in items] == list(map(repr, numbers))


def test_values_that_are_equal_keep_their_own_types():
    batch = step(0, spans=4)
    for index, value in enumerate((1, True, 1.0, "1")):
        change(batch, index, attributes={"a": value})
    for spans in by_ours([batch], Limits()):
        kinds = [next(iter(one["attributes"][0]["value"])) for one in spans]
        assert kinds == ["intValue", "boolValue", "doubleValue", "stringValue"]


@pytest.mark.parametrize("kind", [JsonEncoder, ProtobufEncoder])
def test_documents_stay_near_their_size_and_divide_only_large_batches(kind):
    documents = list(kind(Limits()).documents([*steps(200), step(200, spans=2000)], 20_000, Pacer()))
    assert sum(document.spans for document in documents) == 3000
    assert max(len(document.content) for document in documents) < 60_000
    assert all(document.spans % 5 == 0 for document in documents if 200 not in document.steps)
    assert documents[-1].steps == [200]
