"""Sampling, and the limit on a trace's size."""

import threading
import time

import pytest
from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.trace import StatusCode

import otel_torch
from tests.support.processes import wait_until
from tests.support.traces import read_directory
from tests.support.training import STEP, Learner, loader


@pytest.fixture
def every_fifth(tmp_path, instrumented):
    otel_torch.configure(directory=tmp_path / "traces", sample_every=5, print_summary=False)
    return instrumented


def test_every_nth_step_is_exported_and_all_are_counted(every_fifth):
    Learner().train(20)
    spans = every_fifth()
    ranks = spans.of_kind("rank")
    assert [rank["torch.step"] for rank in ranks if "torch.kept" not in rank.attributes] == [0, 5, 10, 15]
    assert spans.trees() == [STEP] * len(ranks)
    assert ranks[0]["torch.sample_every"] == 5
    assert otel_torch.summary().as_dict()["step/calls"] == 20
    assert otel_torch.stats()["left_out"] == {"sampling": 5 * (20 - len(ranks))}


def test_slow_and_failed_steps_are_kept_whole(every_fifth):
    learner, longest = Learner(), 0
    for index, batch in enumerate(loader(14)):
        start = time.monotonic()
        learner.learn(batch)
        if index == 2:
            with pytest.raises(ValueError), otel_torch.span("check"):
                raise ValueError
        # Past the two seconds after which a sampled step's spans would have left.
        time.sleep(max(2.5, 3 * longest) if index == 12 else 0)
        longest = max(longest, time.monotonic() - start)

    ranks = {rank["torch.step"]: rank for rank in every_fifth().of_kind("rank")}
    assert (ranks[2]["torch.kept"], ranks[12]["torch.kept"]) == ("failed", "slow")
    assert ranks[12].parent.tree() == STEP


def test_sampling_decision_is_handed_out(every_fifth):
    flags = []
    for _ in range(6):
        with otel_torch.step() as span:
            flags.append(span.get_span_context().trace_flags.sampled)
    assert flags == [True, False, False, False, False, True]


def test_other_traces_are_sampled_too(every_fifth):
    for index in range(10):
        with otel_torch.span("request", {"index": index}), otel_torch.span("inner"):
            pass
    assert every_fifth().trees() == ["request(inner)"] * 2


@pytest.mark.parametrize(("count", "text"), [(12_000, ""), (1_500, "x" * 4000)])
def test_trace_stays_within_its_limits(instrumented, count, text):
    with otel_torch.step():
        for index in range(count):
            with otel_torch.span("outer"), otel_torch.span("inner", {"text": text}) as span:
                if index == count - 1:
                    span.set_status(StatusCode.ERROR, "kept")
        Learner().train(1)

    spans = instrumented()
    rank = spans.one("rank 0")
    assert 500 < len(spans) <= 10_000
    assert len(text) * len(spans.named("inner")) < 4_500_000
    assert all(span.parent for span in spans if span.kind != "step")
    assert [span.name for span in spans.of_kind("phase")] == ["data", "forward", "backward", "optimizer"]
    assert [span.error for span in spans if span.error] == ["kept"]
    assert rank["torch.left_out.spans"] == 2 * count - len(spans.of_kind("user"))
    assert rank["torch.left_out.spans"] == otel_torch.stats()["left_out"]["span_limit"]
    assert 0 < rank["torch.left_out.ns"] < rank.end - rank.start
    assert otel_torch.summary().as_dict()["inner/calls"] == count


def test_span_that_was_made_long_before_it_began_can_be_left_out(exported):
    with otel_torch.span("request"):
        inner = otel_torch.span("inner")
        for _ in range(12_000):
            with otel_torch.span("item"):
                pass
        with otel_torch.span("outer"), inner:
            pass
    spans = exported()
    assert len(spans) + sum(otel_torch.stats()["left_out"].values()) == 12_003
    assert len(spans.trees()) == 1


def test_children_of_folded_calls_move_to_the_fold(instrumented):
    learner = Learner()
    learner.model.register_forward_hook(otel_torch.traced("hook")(lambda *_: None))
    learner.train(1)
    learner.evaluate(loader(40))
    spans = instrumented()
    folds = [span for span in spans if "torch.calls" in span.attributes]
    assert [(fold.name, fold["torch.calls"], len(fold.children)) for fold in folds] == [
        ("data", 8, 0),
        ("forward", 8, 8),
    ]
    assert all(span.parent for span in spans if span.parent_id)


def test_spans_leave_by_themselves_while_their_parent_is_open(instrumented, tmp_path):
    learner = Learner()
    with otel_torch.span("main"):
        learner.evaluate(next(iter(loader(1))))
        wait_until(lambda: len(read_directory(tmp_path / "traces").named("forward")) == 2)
        learner.train(1)
        wait_until(lambda: read_directory(tmp_path / "traces").named("step"))
    assert instrumented().trees() == ["main(data, forward, forward)", STEP]


def test_whole_traces_go_and_are_counted_when_the_pipeline_falls_far_behind(exported, tmp_path):
    entered, go_on = threading.Event(), threading.Event()

    class SlowProvider(NoOpMeterProvider):
        def get_meter(self, *args):
            entered.set()
            go_on.wait()
            return super().get_meter(*args)

    otel_torch.configure(
        directory=tmp_path / "traces", meter_provider=SlowProvider(), sample_every=100, print_summary=False
    )
    with otel_torch.span("first"):
        pass
    assert entered.wait(60)
    try:
        for _ in range(22_000):
            with otel_torch.step():
                for _ in range(4):
                    with otel_torch.span("work"):
                        pass
    finally:
        go_on.set()
    assert not otel_torch.flush(120)

    stats, spans = otel_torch.stats(), read_directory(tmp_path / "traces")
    files, steps = stats["destinations"]["files"], len(spans.of_kind("step"))
    assert set(spans.trees()) == {"first", "step(rank 0(work, work, work, work))"}
    assert stats["recorded"] == files["delivered"] + files["reasons"]["overloaded"]
    assert 5 * steps + files["dropped"] + stats["left_out"]["sampling"] == 5 * 22_000


def test_the_steps_that_are_not_exported_are_described_by_those_that_are(every_fifth):
    learner = Learner()
    for index, batch in enumerate(loader(13)):
        learner.learn(batch)
        if index % 5 == 0:
            with otel_torch.span("log"):
                time.sleep(0.01)
    assert otel_torch.shutdown(60)

    spans, table = every_fifth(), otel_torch.summary().as_dict()
    ranks = spans.of_kind("rank")
    described = [span for span in spans if "torch.unsampled.steps" in span.attributes]
    assert len(ranks) + sum(span["torch.unsampled.steps"] for span in described) == 13
    unsampled_ms = sum(span["torch.unsampled.total_ns"] for span in described) / 1e6
    assert sum(rank.ms for rank in ranks) + unsampled_ms == pytest.approx(table["step/total_ms"])
    forward_ms = sum(span.ms for span in spans.named("forward"))
    for span in described:
        times = dict(zip(span["torch.unsampled.span_names"], span["torch.unsampled.span_ns"], strict=True))
        assert set(times) == {"phase/data", "phase/forward", "phase/backward", "phase/optimizer"}
        assert 0 < span["torch.unsampled.median_ns"] <= span["torch.unsampled.total_ns"]
        forward_ms += times["phase/forward"] / 1e6
    assert forward_ms == pytest.approx(table["forward/total_ms"])


def test_the_steps_after_the_last_exported_one_are_described_at_shutdown(every_fifth):
    Learner().train(3)
    assert otel_torch.shutdown(60)
    spans = every_fifth()
    assert spans.trees() == [STEP, "unsampled"]
    tail = spans.one("unsampled")
    assert (tail.kind, tail["torch.unsampled.steps"], tail.start) == ("unsampled", 2, spans.one("step").end)
    assert tail.end - tail.start == tail["torch.unsampled.total_ns"]


def test_memory_stays_bounded_while_the_pipeline_is_held_up(jobs):
    script = """
        import gc, threading
        from opentelemetry.metrics import NoOpMeterProvider
        import otel_torch
        from tests.support.processes import wait_until

        entered, go_on = threading.Event(), threading.Event()

        class SlowProvider(NoOpMeterProvider):
            def get_meter(self, *args):
                entered.set()
                go_on.wait()
                return super().get_meter(*args)

        otel_torch.configure(meter_provider=SlowProvider(), sample_every=1000, print_summary=False)
        with otel_torch.span("first") as first:
            pass
        entered.wait()
        for _ in range(110_000):
            with otel_torch.span("request"):
                pass
        wait_until(lambda: sum(type(thing) is type(first) for thing in gc.get_objects()) < 101_000, 30)
        go_on.set()
        otel_torch.flush(60)
        print(otel_torch.stats()["destinations"]["files"]["reasons"]["overloaded"])
    """
    assert jobs.run(script).result == 10_000
