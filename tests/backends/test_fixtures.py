"""The Jaeger config in deploy/ keeps traces, and the fixtures can tell when something is wrong."""

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

pytestmark = pytest.mark.backend


def stock_tracer(jaeger, service):
    provider = TracerProvider(resource=Resource({"service.name": service}), shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{jaeger.http_endpoint}/v1/traces")))
    return provider.get_tracer("test")


def test_traces_outlive_a_restart_of_jaeger(jaeger):
    assert jaeger.spans() == jaeger.spans("front") == []
    front, back = stock_tracer(jaeger, "front"), stock_tracer(jaeger, "back")
    for _ in range(2):
        with front.start_as_current_span("outer"), back.start_as_current_span("inner", attributes={"n": 1}):
            pass

    jaeger.stop()
    jaeger.start()

    assert jaeger.services() == ["back", "front"]
    assert jaeger.spans().trees() == jaeger.spans("back").trees() == ["outer(inner)"] * 2
    assert [span["n"] for span in jaeger.spans().named("inner")] == [1, 1]
    assert jaeger.warnings() == []


def test_a_missing_parent_is_a_warning(jaeger):
    absent = trace.NonRecordingSpan(trace.SpanContext(1, 2, True, trace.TraceFlags(1)))
    stock_tracer(jaeger, "front").start_span("orphan", trace.set_span_in_context(absent)).end()

    (warning,) = jaeger.warnings()
    assert "parent" in warning


def test_the_browser_notes_script_errors(page, tmp_path):
    (tmp_path / "page.html").write_text("<button onclick='missing()'>go</button>")
    page.goto((tmp_path / "page.html").as_uri())
    page.click("button")

    assert page.evaluate("document.body.innerText") == "go"
    assert page.problems == ["missing is not defined"]
