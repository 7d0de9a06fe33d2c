"""Delivery through the application's own provider."""

import itertools
import random
import time

from opentelemetry import propagate
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, Decision, ParentBased, Sampler, SamplingResult
from opentelemetry.trace import StatusCode

import otel_torch
from otel_torch._common.spans import Event, Link, Stream
from tests.export.batches import change, counts, source, step, steps, within
from tests.support.traces import from_sdk, read_directory


def application(processor=SimpleSpanProcessor, exporter=None, **options):
    exporter = exporter or InMemorySpanExporter()
    provider = TracerProvider(resource=Resource({"service.name": "app"}), shutdown_on_exit=False, **options)
    provider.add_span_processor(processor(exporter))
    return provider, lambda: from_sdk(exporter.get_finished_spans())


def test_spans_keep_their_ids_and_times_and_take_the_providers_resource(deliver, tmp_path):
    provider, spans = application()
    batch = step(3, spans=2)
    start = batch.spans[0].start
    change(batch, 0, stream=Stream("cuda:1", 7), host_start=start - 50, host_end=start - 40)
    change(batch, 0, events=[Event("exception", start, {"a": 1})], links=[Link(5, 6, {})])
    change(batch, 0, status=StatusCode.ERROR, status_message="broke")
    state = random.getstate()
    delivery = deliver(tracer_provider=provider, directory=tmp_path)
    delivery.submit([batch])
    assert delivery.shutdown(within())
    assert random.getstate() == state

    fields = ("trace_id", "span_id", "parent_id", "start", "end", "attributes", "events", "links", "error")
    for theirs, ours in zip(spans(), read_directory(tmp_path), strict=True):
        assert [getattr(theirs, field) for field in fields] == [getattr(ours, field) for field in fields]
        assert theirs.resource["service.name"] == "app"

    provider.get_tracer("otel_torch").start_span("afterwards").end()
    assert spans().one("afterwards").trace_id != spans().one("step").trace_id


def test_its_processors_and_limits_apply(deliver):
    class Stamping(SpanProcessor):
        def on_start(self, span, parent_context=None):
            span.set_attribute("tenant", "vision")

    provider, spans = application(span_limits=SpanLimits(max_span_attributes=6, max_span_attribute_length=6))
    provider.add_span_processor(Stamping())
    batch = step(0, spans=2)
    change(batch, 0, attributes=dict.fromkeys("abcdefg", 1))
    change(batch, 1, attributes={"a": "long enough"})
    delivery = deliver(tracer_provider=provider)
    delivery.submit([batch])
    assert delivery.flush(within())
    ours = {"torch.rank": 0, "torch.step": 0, "torch.kind": "step", "torch.clock": "host"}
    assert spans().one("step").attributes == {**ours, "a": "long e", "tenant": "vision"}
    assert len(spans().one("forward").attributes) == 6
    assert spans().one("forward").attributes.keys() > ours.keys()


def test_a_service_name_that_was_asked_for_replaces_the_providers(deliver):
    provider, spans = application()
    delivery = deliver(tracer_provider=provider, service_name="train")
    delivery.submit([step(0, spans=1)])
    assert delivery.flush(within())
    assert spans().one("step").resource["service.name"] == "train"
    assert provider.resource.attributes["service.name"] == "app"


def test_its_sampler_decides_once_for_a_step_that_comes_in_parts(deliver):
    class EveryOther(Sampler):
        answers = itertools.cycle([Decision.RECORD_AND_SAMPLE, Decision.DROP])

        def should_sample(self, *_, **__):
            return SamplingResult(next(self.answers))

        def get_description(self):
            return "every other"

    provider, spans = application(sampler=ParentBased(EveryOther()))
    delivery = deliver(tracer_provider=provider)
    for number in range(4):
        children, root = step(number, spans=3, origin=source(rank=1)), step(number)
        root.trace_id, root.spans, children.spans = children.trace_id, children.spans[2:], children.spans[:2]
        for part in (children, root):
            delivery.submit([part])
            assert delivery.flush(within())
    assert spans().trees() == ["step(forward, forward)"] * 2
    assert counts(delivery.stats(), "provider") == {"delivered": 6, "sampler": 6}


def test_a_burst_does_not_overflow_a_batch_processor_of_default_size(deliver):
    class Slow(InMemorySpanExporter):
        def export(self, spans):
            time.sleep(0.15)
            return super().export(spans)

    provider, spans = application(BatchSpanProcessor, Slow())
    delivery = deliver(tracer_provider=provider)
    delivery.submit([step(0, spans=6000)])
    assert delivery.flush(within())
    assert len(spans()) == 6000
    provider.shutdown()


def test_a_processor_that_raises_costs_at_most_its_span(deliver):
    class Raising(SpanProcessor):
        def on_start(self, span, parent_context=None):
            if span.name == "step":
                raise ValueError

    provider, spans = application()
    provider.add_span_processor(Raising())
    delivery = deliver(tracer_provider=provider)
    delivery.submit(steps(2))
    delivery.flush(within())
    # Newer SDKs catch the exception themselves.
    assert counts(delivery.stats(), "provider")["delivered"] == len(spans()) >= 8


def test_a_parent_based_sampler_follows_a_remote_parent():
    exporter, provider = InMemorySpanExporter(), TracerProvider(sampler=ParentBased(ALWAYS_OFF))
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    otel_torch.configure(tracer_provider=provider, print_summary=False)
    remote = propagate.extract({"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
    with provider.get_tracer("application").start_as_current_span("request", remote), otel_torch.span("ours"):
        pass
    with otel_torch.span("root"):
        pass
    assert otel_torch.shutdown(60)
    assert from_sdk(exporter.get_finished_spans()).trees() == ["request(ours)"]
