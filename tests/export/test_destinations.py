"""Which destinations are chosen, and exporters, samplers and limits from the standard variables."""

import json
import math
import threading

import pytest
from opentelemetry import context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

from otel_torch._common.spans import Batch, Event, Link, SpanTemplate
from otel_torch._export.worker import CAPACITY
from tests.export.batches import SOURCE, change, counts, span, step, steps, within
from tests.support.otlp_server import HANG
from tests.support.processes import wait_until
from tests.support.traces import from_sdk, read_directory


class GatedExporter(InMemorySpanExporter):
    def __init__(self):
        super().__init__()
        self.entered, self.gate = threading.Event(), threading.Event()

    def export(self, spans):
        self.entered.set()
        self.gate.wait()
        return super().export(spans)


def test_every_named_destination_gets_every_span(deliver, http_server, tmp_path):
    exporter = InMemorySpanExporter()
    provider = TracerProvider(shutdown_on_exit=False)
    delivery = deliver(
        **http_server.settings, directory=tmp_path, exporter=exporter, tracer_provider=provider
    )
    delivery.submit(steps(2))
    assert delivery.shutdown(within())
    names = ["otlp", "files", "exporter", "provider"]
    assert [counts(delivery.stats(), name) for name in names] == [{"delivered": 10}] * 4
    for spans in (http_server.spans(), from_sdk(exporter.get_finished_spans())):
        assert [(s.span_id, s.start, s.attributes, s.resource) for s in spans] == [
            (s.span_id, s.start, s.attributes, s.resource) for s in read_directory(tmp_path)
        ]
    assert exporter.export([]) is SpanExportResult.SUCCESS, "the application's exporter was shut down"


@pytest.mark.parametrize(
    ("variables", "arguments", "names"),
    [
        ({}, {}, ["files"]),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x"}, {}, ["otlp"]),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x"}, {"directory": "d"}, ["files"]),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x", "OTEL_TRACES_EXPORTER": "none"}, {}, []),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x", "OTEL_TRACES_EXPORTER": "console"}, {}, ["exporter"]),
        ({"OTEL_TRACES_EXPORTER": "console, otlp"}, {}, ["otlp", "exporter"]),
        ({"OTEL_TRACES_EXPORTER": "none"}, {"directory": "d"}, ["files"]),
        ({"OTEL_TRACES_EXPORTER": "nonesuch"}, {}, ["files"]),
    ],
)
def test_the_choice_of_destinations(deliver, monkeypatch, variables, arguments, names, tmp_path, caplog):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert list(deliver(**arguments).stats()["destinations"]) == names
    assert ("OTEL_TRACES_EXPORTER accepts" in caplog.text) == ("nonesuch" in variables.values())
    assert list(tmp_path.iterdir()) == []


def test_nan_and_infinity_are_text_in_every_destination(deliver, http_server, tmp_path):
    given = {"nan": math.nan, "up": math.inf, "down": -math.inf, "list": (1.5, math.nan), "fine": 2.0}
    sent = {"nan": "NaN", "up": "Infinity", "down": "-Infinity", "list": ["1.5", "NaN"], "fine": 2.0}
    own, in_template = span(attributes=given), span(SpanTemplate("fixed", "user", given))
    eventful = span(attributes=given, events=[Event("spike", 1, given)], links=[Link(1, 2, given)])
    exporter, behind_provider = InMemorySpanExporter(), InMemorySpanExporter()
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(behind_provider))
    delivery = deliver(
        **http_server.settings, directory=tmp_path, exporter=exporter, tracer_provider=provider
    )
    delivery.submit([Batch(SOURCE, 7, [own, in_template, eventful], 0)])
    assert delivery.shutdown(within())

    sdk_spans = [each.get_finished_spans() for each in (exporter, behind_provider)]
    for spans in (http_server.spans(), read_directory(tmp_path), *map(from_sdk, sdk_spans)):
        assert [{key: one[key] for key in given} for one in spans] == [sent] * 3
        ((_, of_event),) = spans[-1].events
        assert {**of_event, "list": list(of_event["list"])} == sent
    assert [spans[-1].links[0].attributes["nan"] for spans in sdk_spans] == ["NaN", "NaN"]
    assert http_server.requests[0].spans[-1].links[0].attributes[0].value.string_value == "NaN"


def test_an_installed_exporter_and_sampler_are_found_by_name(deliver, monkeypatch, tmp_path):
    (tmp_path / "plugin_for_test.py").write_text(
        "from opentelemetry.sdk.trace import export, sampling\n"
        "exporter = lambda: export.ConsoleSpanExporter(out=open('printed', 'w'))\n"
        "sampler = lambda argument: sampling.TraceIdRatioBased(float(argument))\n"
    )
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[opentelemetry_traces_exporter]\nmine = plugin_for_test:exporter\n"
        "[opentelemetry_traces_sampler]\nmine = plugin_for_test:sampler\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in {"EXPORTER": "mine", "SAMPLER": "mine", "SAMPLER_ARG": "0.5"}.items():
        monkeypatch.setenv(f"OTEL_TRACES_{name}", value)
    low, high = steps(2, spans=1)
    low.trace_id, high.trace_id = 1, 2**64 - 1
    delivery = deliver()
    delivery.submit([low, high])
    assert delivery.shutdown(within())
    assert json.loads((tmp_path / "printed").read_text())["attributes"]["torch.step"] == 0


def test_a_provider_that_is_not_the_sdks_is_refused_at_once(deliver):
    class Lookalike:
        def add_span_processor(self, processor): ...

    with pytest.raises(TypeError, match=r"tracer_provider accepts .* not Lookalike"):
        deliver(tracer_provider=Lookalike())


def test_the_sampler_variable_keeps_the_traces_that_the_sdk_would(deliver, monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.25")
    delivery, batches = deliver(directory=tmp_path), steps(100)
    delivery.submit(batches)
    assert delivery.flush(within())
    stock = TraceIdRatioBased(0.25)
    kept = [batch for batch in batches if stock.should_sample(None, batch.trace_id, "").decision.is_sampled()]
    assert {span.trace_id for span in read_directory(tmp_path)} == {f"{b.trace_id:032x}" for b in kept}
    assert counts(delivery.stats(), "files") == {"delivered": 5 * len(kept), "sampler": 500 - 5 * len(kept)}
    assert [batch for batch in batches if delivery.samples(batch.trace_id, None)] == kept
    assert (delivery.samples(2**64 - 1, True), delivery.samples(1, False)) == (True, False)


@pytest.mark.parametrize(
    ("sampler", "argument"), [("nonesuch", ""), ("traceidratio", "2"), ("traceidratio", "x")]
)
def test_a_wrong_sampler_variable_warns_and_keeps_everything(deliver, monkeypatch, sampler, argument, caplog):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", sampler)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", argument)
    assert deliver().samples(2**64 - 1, None)
    assert "accepts" in caplog.text


def test_the_limit_variables_apply_and_spare_our_own_attributes(deliver, monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_ATTRIBUTE_COUNT_LIMIT", "5")
    monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "4")
    monkeypatch.setenv("OTEL_SPAN_EVENT_COUNT_LIMIT", "1")
    monkeypatch.setenv("OTEL_SPAN_LINK_COUNT_LIMIT", "many")
    batch = step(0, spans=1)
    change(batch, 0, attributes={"first": "abcdef", "second": 2})
    change(batch, 0, events=[Event("older", 1, {}), Event("newer", 2, {"text": "abcdef"})])
    delivery = deliver(directory=tmp_path)
    delivery.submit([batch])
    assert delivery.flush(within())
    (saved,) = read_directory(tmp_path)
    ours = {"torch.rank": 0, "torch.step": 0, "torch.kind": "step", "torch.clock": "host"}
    assert saved.attributes == {**ours, "first": "abcd"}
    assert saved.events == [("newer", {"text": "abcdef"})]


def test_an_exporter_that_fails_or_raises_is_counted_and_runs_untraced(deliver, caplog):
    suppressed = []

    class Failing:
        def export(self, spans):
            suppressed.append(context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY))
            if len(suppressed) == 1:
                raise ConnectionError("http://me:secret@host")
            return SpanExportResult.FAILURE

    delivery = deliver(exporter=Failing())
    for number in range(2):
        delivery.submit([step(number)])
        assert not delivery.flush(within())
    assert counts(delivery.stats(), "exporter") == {"export_failed": 10}
    assert suppressed == [True, True]
    assert "ConnectionError" in caplog.text
    assert "secret" not in caplog.text


def test_stuck_destinations_hold_up_neither_another_nor_shutdown(deliver, http_server, tmp_path, caplog):
    http_server.default, exporter = HANG, GatedExporter()
    delivery = deliver(**http_server.settings, exporter=exporter, directory=tmp_path)
    delivery.submit([step(0)])
    exporter.entered.wait()
    delivery.submit(steps(3))
    wait_until(lambda: counts(delivery.stats(), "files") == {"delivered": 20})
    assert not delivery.flush(within(0.1))
    assert not delivery.shutdown(within(0.5))
    delivery.submit([step(9)])
    assert counts(delivery.stats(), "exporter") == {"waiting": 5, "shutdown": 20}
    assert "20 spans had not reached the exporter destination" in caplog.text
    exporter.gate.set()


def test_a_stuck_destination_sheds_the_oldest_ordinary_steps_whole(deliver, caplog):
    exporter = GatedExporter()
    delivery = deliver(exporter=exporter)
    delivery.submit([step(0)])
    exporter.entered.wait()
    slow, divided, filler = step(1, precious=True), step(2), step(3, spans=1)
    root = step(2, spans=1)
    root.trace_id, root.spans, divided.spans = divided.trace_id, divided.spans[-1:], divided.spans[:-1]
    filler.spans *= CAPACITY - 6
    delivery.submit([slow, divided, filler, step(4), root])
    exporter.gate.set()
    assert not delivery.flush(within())
    assert counts(delivery.stats(), "exporter") == {"delivered": 15, "queue_full": CAPACITY - 1}
    assert {span["torch.step"] for span in from_sdk(exporter.get_finished_spans())} == {0, 1, 4}
    assert "cannot keep up" in caplog.text


def test_the_first_batches_of_a_step_that_turns_out_precious_are_kept_too(deliver):
    exporter = GatedExporter()
    delivery = deliver(exporter=exporter)
    delivery.submit([step(0)])
    exporter.entered.wait()
    early, failed, filler = step(1), step(1, precious=True), step(2, spans=1)
    failed.trace_id = early.trace_id
    filler.spans *= CAPACITY - 6
    delivery.submit([early, failed, filler])
    exporter.gate.set()
    delivery.flush(within())
    assert counts(delivery.stats(), "exporter") == {"delivered": 15, "queue_full": CAPACITY - 6}
