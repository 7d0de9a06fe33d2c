import io
import logging
import logging.handlers
import queue

import pytest

import otel_torch

FORMAT = "%(rank)s %(step)s %(trace_id)s %(span_id)s %(message)s"


@pytest.fixture
def log():
    """A logger that no other handler hears. `lines()` gives the words of what it has written."""
    log, stream = logging.Logger("application"), io.StringIO()
    handler = logging.StreamHandler(stream)
    handler.addFilter(otel_torch.LogFilter())
    handler.setFormatter(logging.Formatter(FORMAT))
    log.addHandler(handler)
    log.lines = lambda: [line.split() for line in stream.getvalue().splitlines()]
    return log


def test_the_filter_names_rank_step_and_trace(instrumented, train, log):
    log.info("before")
    train(3, inside=lambda: log.info("inside"))
    ranks = instrumented().of_kind("rank")
    log.info("after")
    assert log.lines() == [
        ["0", "-", "-", "-", "before"],
        *(["0", str(number), span.trace_id, span.span_id, "inside"] for number, span in enumerate(ranks)),
        ["0", "-", "-", "-", "after"],
    ]
    assert len(ranks) == 3


def test_the_step_is_found_under_any_span(exported, application, log):
    tracer, _ = application
    with otel_torch.step(41), tracer.start_as_current_span("theirs") as theirs:
        log.info("theirs")
        with otel_torch.span("ours"):
            log.info("ours")
    ours = exported().one("ours")
    assert log.lines() == [
        ["0", "41", ours.trace_id, f"{theirs.get_span_context().span_id:016x}", "theirs"],
        ["0", "41", ours.trace_id, ours.span_id, "ours"],
    ]


def test_steps_that_are_not_exported_still_have_their_number(exported, tmp_path, train, log):
    otel_torch.configure(directory=tmp_path / "traces", run_id=tmp_path.name, sample_every=100)
    otel_torch.instrument()
    train(3, inside=lambda: log.info("inside"))
    assert [line[1] for line in log.lines()] == ["0", "1", "2"]


def test_a_record_keeps_the_fields_that_it_has(exported, log):
    waiting = queue.SimpleQueue()
    sender = logging.Logger("sender")
    sender.addHandler(logging.handlers.QueueHandler(waiting))
    sender.handlers[0].addFilter(otel_torch.LogFilter())
    with otel_torch.step(5):
        sender.info("queued")
        log.info("own", extra={"step": "warm-up"})
    log.handle(waiting.get())
    assert [(line[1], line[-1]) for line in log.lines()] == [("warm-up", "own"), ("5", "queued")]


def test_the_rank_is_known_before_tracing_and_our_handler_comes_only_when_asked(jobs):
    script = f"""
        import logging
        import otel_torch

        ours = logging.getLogger("otel_torch")
        application = logging.Logger("application")
        application.addHandler(logging.StreamHandler())
        application.handlers[0].addFilter(otel_torch.LogFilter())
        application.handlers[0].setFormatter(logging.Formatter({FORMAT!r}))
        application.info("early")

        otel_torch.configure(directory="traces")
        assert not ours.handlers and not logging.root.handlers
        for _ in range(2):
            otel_torch.configure(directory="traces", log_level="INFO")
        ours.info("once")
        otel_torch.configure(directory="traces")
        assert not ours.handlers
    """
    lines = jobs.run(script, env={"RANK": 3, "WORLD_SIZE": 4}).stderr.splitlines()
    assert lines[0] == "3 - - - early"
    assert [line.split(" ", 2)[2] for line in lines if "once" in line] == ["[rank 3] INFO once"]
