"""The application's spans and ours, opened and closed anywhere among steps."""

import logging

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry import trace

import otel_torch
from tests.support.traces import Spans, read_directory
from tests.support.training import STEP, Learner, loader


def together(ours, theirs):
    for span in [*ours, *theirs]:
        span.children = []
    return Spans.joined([*ours, *theirs])


def test_span_open_when_a_step_starts_is_linked(instrumented, application):
    tracer, theirs = application
    learner = Learner()
    for _ in range(2):
        with tracer.start_as_current_span("epoch"):
            learner.train(2)

    spans, epochs = instrumented(), theirs()
    assert spans.trees() == [STEP] * 4
    assert [epoch.parent_id for epoch in epochs] == ["", ""]
    expected = [[(epoch.trace_id, epoch.span_id)] for epoch in epochs for _ in range(2)]
    assert [span.links for span in spans.of_kind("step")] == expected
    assert [span.links for span in spans.of_kind("rank")] == expected


def test_traceparent_is_linked(monkeypatch, instrumented):
    monkeypatch.setenv("TRACEPARENT", f"00-{'a' * 32}-{'b' * 16}-01")
    Learner().train(1)
    assert instrumented().one("step").links == [("a" * 32, "b" * 16)]


def test_span_opened_inside_a_step_is_a_child(instrumented, application):
    tracer, theirs = application
    learner = Learner()
    learner.train(1)
    for batch in loader(2):
        with tracer.start_as_current_span("compute"), otel_torch.span("ours"):
            learner.backward(batch)
        learner.optimizer.step()
        with tracer.start_as_current_span("log"):
            pass

    spans = together(instrumented(), theirs())
    tree = "step(rank 0(data, compute(ours(forward, backward)), optimizer, log))"
    assert spans.trees() == [STEP, tree, tree]
    assert [span["torch.step"] for span in spans.named("ours")] == [1, 2]


def test_traced_training_function_is_in_every_step(instrumented):
    learner = Learner()
    for batch in loader(2):
        otel_torch.traced("learn")(learner.learn)(batch)
    assert instrumented().trees() == ["step(rank 0(data, learn(forward, backward, optimizer)))"] * 2


def test_current_span_in_a_step_is_the_ranks(instrumented):
    learner, seen = Learner(), []
    for batch in loader(2):
        learner.backward(batch)
        trace.get_current_span().set_attribute("tokens", 8)
        seen.append(trace.get_current_span().get_span_context())
        otel_torch.set_step(50 + len(seen))
        learner.optimizer.step()
    assert not trace.get_current_span().get_span_context().is_valid

    ranks = instrumented().of_kind("rank")
    assert [(f"{c.trace_id:032x}", f"{c.span_id:016x}") for c in seen] == [
        (r.trace_id, r.span_id) for r in ranks
    ]
    assert [(rank["tokens"], rank["torch.step"]) for rank in ranks] == [(8, 51), (8, 52)]


def test_model_served_after_training_nests_under_the_request(instrumented, application):
    tracer, theirs = application
    learner = Learner()
    learner.train(1)
    for _ in range(2):
        with tracer.start_as_current_span("request", kind=trace.SpanKind.SERVER):
            learner.evaluate([torch.ones(2, 4)])
    assert together(instrumented(), theirs()).trees() == [STEP, "request(forward)", "request(forward)"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(moves=st.lists(st.sampled_from(["open ours", "open theirs", "close", "go on", "go on"]), max_size=40))
def test_spans_across_step_boundaries_do_no_harm(tmp_path_factory, application, caplog, moves):
    tracer, theirs = application
    known = {span.span_id for span in theirs()}
    directory = tmp_path_factory.mktemp("traces")
    otel_torch.configure(directory=directory, run_id=directory.name, print_summary=False)
    otel_torch.instrument(skip=["gc"])
    learner, opened = Learner(), []

    def loop():
        for batch in loader(5):
            yield
            loss = learner.model(batch).sum()
            yield
            loss.backward()
            yield
            learner.optimizer.step()
            yield

    steps = loop()
    try:
        for move in moves:
            if move == "go on":
                next(steps, None)
            elif move == "close" and opened:
                opened.pop().__exit__(None, None, None)
            elif move != "close":
                opened.append(
                    otel_torch.span("ours") if "ours" in move else tracer.start_as_current_span("app")
                )
                opened[-1].__enter__()
        list(steps)
        while opened:
            opened.pop().__exit__(None, None, None)
        assert not trace.get_current_span().get_span_context().is_valid
    finally:
        otel_torch.uninstrument()
        assert otel_torch.shutdown(60)

    spans = together(read_directory(directory), [span for span in theirs() if span.span_id not in known])
    assert all(span.parent for span in spans if span.parent_id)
    assert len(spans.of_kind("step")) == 5
    for step in spans.of_kind("step"):
        phases = [span for span in spans.of_kind("phase") if span.trace_id == step.trace_id]
        assert [span.name for span in phases] == ["data", "forward", "backward", "optimizer"]
        assert {span["torch.step"] for span in phases} == {step["torch.step"]}
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
