"""The entry point. tests/integrations/test_contrib.py runs it under the real `opentelemetry-instrument`."""

from importlib.metadata import entry_points

import torch
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_torch
from tests.support.traces import from_sdk


def test_it_takes_a_provider_and_is_safe_to_repeat_and_undo(exported, train):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumentor = entry_points(group="opentelemetry_instrumentor")["torch"].load()
    call = torch.nn.Module.__call__

    instrumentor().instrument(tracer_provider=provider, skip_dep_check=True)
    instrumentor().instrument()
    train(1)
    instrumentor().uninstrument()
    train(1)

    assert otel_torch.flush(60)
    steps = from_sdk(exporter.get_finished_spans()).of_kind("step")
    assert [[span.name for span in step.children[0].children if span.kind == "phase"] for step in steps] == [
        ["data", "forward", "backward", "optimizer"]
    ]
    assert torch.nn.Module.__call__ is call


def test_a_process_without_torch_gets_no_torch_no_thread_and_no_file(jobs):
    script = """
        import sys, threading
        from importlib.metadata import entry_points

        entry_points(group="opentelemetry_instrumentor")["torch"].load()().instrument()
        assert not {"torch", "opentelemetry.instrumentation"} & set(sys.modules)
        assert threading.active_count() == 1
    """
    assert not jobs.run(script, fresh=True).stderr
    assert not (jobs.directory / "traces").exists()
