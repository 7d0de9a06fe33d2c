import asyncio
import contextlib
import contextvars
import copy
import datetime
import enum
import inspect
import pathlib
import pickle
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from opentelemetry import propagate, trace

import otel_torch


@otel_torch.traced
def scale(value: int, *, by: int = 2) -> int:
    """Multiplies."""
    return value * by


def test_nothing_happens_until_configured():
    with otel_torch.span("idle") as span, otel_torch.step(3):
        span.set_attribute("key", 1)
        otel_torch.set_step(4)
        assert scale(2) == 4
    assert isinstance(span, trace.Span)
    assert not span.is_recording()


def test_spans_nest_and_have_wall_clock_times(exported):
    before = time.time_ns()
    with otel_torch.span("outer", {"split": "val"}) as outer:
        assert trace.get_current_span() is outer
        outer.set_attribute("accuracy", 0.93)
        time.sleep(0.01)
        scale(1)
    after = time.time_ns()

    spans = exported()
    assert spans.trees() == ["outer(scale)"]
    outer = spans.one("outer")
    assert before - 1e6 < outer.start < outer.end < after + 1e6
    assert outer.ms >= 10
    assert (outer["split"], outer["accuracy"], outer.kind) == ("val", 0.93, "user")
    assert "torch.run.id" in outer.attributes
    assert "torch.run.id" not in spans.one("scale").attributes


def test_span_is_a_whole_opentelemetry_span(exported):
    carrier = {}
    with otel_torch.span("other") as other:
        pass
    with otel_torch.span("draft") as span:
        propagate.inject(carrier)
        span.update_name("final")
        span.add_event("halfway", {"done": 5})
        span.add_link(other.get_span_context())
        span.record_exception(KeyError("k"))
        span.set_status(trace.StatusCode.ERROR, "gave up")
    span.set_attribute("late", True)

    spans = exported()
    final = spans.one("final")
    assert carrier["traceparent"] == f"00-{final.trace_id}-{final.span_id}-01"
    assert final.events[0] == ("halfway", {"done": 5})
    assert final.events[1][1]["exception.type"] == "KeyError"
    assert final.links == [(spans.one("other").trace_id, spans.one("other").span_id)]
    assert final.error == "gave up"
    assert "late" not in final.attributes


def test_remote_parent_and_its_sampling_decision_hold(exported):
    from opentelemetry import context

    for name, flags, digit in [("kept", "01", "a"), ("passed over", "00", "c")]:
        token = context.attach(propagate.extract({"traceparent": f"00-{digit * 32}-{'b' * 16}-{flags}"}))
        with otel_torch.span(name):
            pass
        context.detach(token)
    (span,) = exported()
    assert (span.name, span.trace_id, span.parent_id) == ("kept", "a" * 32, "b" * 16)
    assert otel_torch.stats()["left_out"] == {"sampling": 1}


def test_traced_keeps_identity_and_signature():
    assert (scale.__name__, scale.__doc__, scale.__module__) == ("scale", "Multiplies.", __name__)
    assert str(inspect.signature(scale)) == "(value: int, *, by: int = 2) -> int"
    assert pickle.loads(pickle.dumps(scale)) is scale


def test_traced_names(exported):
    class Model:
        @otel_torch.traced
        def bare(self):
            return self

        @otel_torch.traced("labelled", {"level": 1})
        @staticmethod
        def static():
            return 1

        @otel_torch.traced(name="by keyword")
        @classmethod
        def of_class(cls):
            return cls

    model = Model()
    assert (model.bare(), model.static(), model.of_class()) == (model, 1, Model)
    spans = exported()
    assert spans.trees() == ["test_traced_names.<locals>.Model.bare", "labelled", "by keyword"]
    assert spans.one("labelled")["level"] == 1


@pytest.mark.parametrize("wrong", [3, dict])
def test_traced_refuses_what_is_no_function(wrong):
    with pytest.raises(TypeError, match="traced accepts"):
        otel_torch.traced(wrong)


def test_exception_is_recorded_and_unchanged(exported):
    error = RuntimeError("out of <memory>")

    @otel_torch.traced("fails")
    def fails(tensor):
        raise error

    tensor = torch.ones(1)
    alive = weakref.ref(tensor)
    with pytest.raises(RuntimeError) as raised:
        fails(tensor)
    assert raised.value is error
    assert error.__context__ is None
    error.__traceback__ = raised = tensor = None
    assert alive() is None

    span = exported().one("fails")
    assert span.error == "RuntimeError: out of <memory>"
    assert "raise error" in span.events[0][1]["exception.stacktrace"]


def test_generator_is_current_only_while_it_runs(exported):
    @otel_torch.traced("produce")
    def produce():
        with otel_torch.span("inside"):
            sent = yield 1
            scale(sent)
        try:
            yield 2
        except KeyError:
            return "caught"

    generator = produce()
    assert inspect.isgeneratorfunction(produce)
    assert next(generator) == 1
    with otel_torch.span("consumer"):
        assert generator.send(5) == 2
    with pytest.raises(StopIteration, match="caught"):
        generator.throw(KeyError())
    closed = produce()
    next(closed)
    closed.close()

    spans = exported()
    assert spans.trees() == ["produce(inside(scale))", "consumer", "produce(inside)"]
    assert not any(span.error for span in spans)


def test_coroutines_and_async_generators_keep_their_own_parents(exported):
    @otel_torch.traced("stream")
    async def stream():
        for index in range(2):
            await asyncio.sleep(0)
            yield scale(index)

    @otel_torch.traced("task")
    async def task():
        return [item async for item in stream()]

    async def main():
        return await asyncio.gather(task(), task())

    assert inspect.iscoroutinefunction(task)
    assert inspect.isasyncgenfunction(stream)
    assert asyncio.run(main()) == [[0, 2], [0, 2]]
    assert exported().trees() == ["task(stream(scale, scale))"] * 2


def test_threads_lose_nothing(exported):
    def work():
        for _ in range(200):
            with otel_torch.span("outer"):
                scale(1)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert exported().trees() == ["outer(scale)"] * 800
    stats = otel_torch.stats()
    assert stats["recorded"] == stats["destinations"]["files"]["delivered"] == 1600


class Unprintable:
    def __repr__(self):
        raise AssertionError("printing this could wait for a device")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.5), 0.5),
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.zeros((2, 3)), "ndarray(shape=[2, 3], dtype=float64)"),
        (2**64 - 1, "18446744073709551615"),
        ("lone \ud800", "lone \\ud800"),
        (b"bytes", "bytes"),
        ("x" * 20_000, "x" * 16_383 + "…"),
        ([1, 2.5], [1.0, 2.5]),
        ([1, "a", None], ["1", "a", "None"]),
        (torch.Size([2, 3]), [2, 3]),
        (torch.tensor(1.5, requires_grad=True), 1.5),
        (torch.ones(2, device="meta"), "Tensor(shape=[2], dtype=torch.float32, device=meta)"),
        (torch.bfloat16, "torch.bfloat16"),
        (pathlib.PurePosixPath("/data"), "/data"),
        (datetime.date(2026, 1, 2), "2026-01-02"),
        (enum.Enum("Mode", "TRAIN").TRAIN, "TRAIN"),
        (Unprintable(), "<Unprintable>"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_odd_attribute_values(exported, value, expected):
    with otel_torch.span("odd", {"given": value, "nested": {"in": value}, "absent": None}):
        pass
    span = exported().one("odd")
    assert span["given"] == span["nested.in"] == expected
    assert type(span["given"]) is type(expected)
    assert "absent" not in span.attributes


@pytest.mark.parametrize("end_time", [-1, 0, 2**63, 2**80, 1.5e18])
def test_any_end_time_gives_a_span_that_ends_after_it_starts(exported, end_time):
    for _ in range(4):
        with otel_torch.span("odd") as span:
            span.end(end_time)
    sent = exported()
    assert [span.start <= span.end for span in sent] == [True] * 4
    assert otel_torch.summary().rows[0].total_ms == pytest.approx(sum(span.ms for span in sent))


def test_a_child_that_comes_after_its_parent_was_sent_joins_its_trace(exported):
    with otel_torch.span("first"):
        pass
    exported()
    with otel_torch.span("parent"):
        later = contextvars.copy_context()
    exported()
    later.run(scale, 1)
    assert exported().trees() == ["first", "parent(scale)"]


def test_copy_of_a_span_is_that_span(exported):
    with otel_torch.step() as step, otel_torch.span("work") as span:
        assert copy.copy(step) is step and copy.copy(span) is span


def test_span_made_current_before_it_begins_is_nobodys_parent(exported):
    early = otel_torch.span("early")
    with trace.use_span(early), otel_torch.span("outer"), early:
        pass
    assert exported().trees() == ["outer(early)"]


@contextlib.contextmanager
def interrupted_on_entering():
    """Ctrl-C strikes in `__enter__`, just after the span has become current."""
    before = trace.get_current_span()

    def on_event(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and trace.get_current_span() is not before:
            raise KeyboardInterrupt
        return on_event if frame.f_code.co_name == "__enter__" else None

    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs it set before tracing starts
    sys.settrace(on_event)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(None)


@pytest.mark.parametrize(
    ("make", "tree"), [(otel_torch.step, "step(rank 0)"), (lambda: otel_torch.span("a"), "a")]
)
def test_ctrl_c_as_a_block_begins_leaves_nothing_open(exported, make, tree):
    before = trace.get_current_span()
    with interrupted_on_entering(), make():
        pytest.fail("not interrupted")
    assert trace.get_current_span() is before
    with make():
        pass
    assert exported().trees() == [tree, tree]


def test_long_chain_of_spans_is_freed_without_a_crash(jobs):
    done = jobs.run("""
        import contextlib, threading
        import otel_torch

        def nest():
            with contextlib.ExitStack() as stack:
                for _ in range(90_000):
                    stack.enter_context(otel_torch.span("nested"))
            print(otel_torch.shutdown(60), otel_torch.stats()["faults"])

        threading.stack_size(2 << 20)  # Python 3.13 itself frees up to 10,000 objects deep
        otel_torch.configure(print_summary=False)
        (thread := threading.Thread(target=nest)).start()
        thread.join()
    """)
    assert done.stdout == "True {}\n"


def test_span_still_open_at_shutdown_is_sent(exported):
    with otel_torch.span("main"):
        scale(1)
        otel_torch.shutdown()
    spans = exported()
    assert spans.trees() == ["main(scale)"]
    assert spans.one("main")["torch.timing"] == "launch_only"


def test_a_span_for_a_device_that_cannot_be_timed_says_so(exported):
    with otel_torch.span("elsewhere", device="xpu:0"):
        pass
    span = exported().one("elsewhere")
    assert (span["torch.clock"], span["torch.clock_fallback"]) == ("host", "unsupported_accelerator")


def test_timer_intervals_overlap(exported):
    timer = otel_torch.Timer()
    with otel_torch.span("outer"):
        timer.start("load")
        timer.start("decode")
        time.sleep(0.01)
        timer.stop("load")
        timer.stop("decode")
        timer.start("load")
        timer.stop("load")

    spans, totals = exported(), timer.totals_ms()
    assert spans.trees() == ["outer(load, decode, load)"]
    assert totals == pytest.approx({name: sum(span.ms for span in spans.named(name)) for name in totals})
    assert totals["decode"] >= 10


def test_timer_measures_with_tracing_off_and_names_misuse():
    timer = otel_torch.Timer()
    timer.start("nap")
    with pytest.raises(ValueError, match="'nap' is already running"):
        timer.start("nap")
    time.sleep(0.01)
    timer.stop("nap")
    with pytest.raises(ValueError, match="'nap' is not running"):
        timer.stop("nap")
    assert timer.totals_ms()["nap"] >= 10
    assert pickle.loads(pickle.dumps(timer)).totals_ms() == timer.totals_ms()
