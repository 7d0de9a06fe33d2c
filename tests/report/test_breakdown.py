"""How one rank's time is divided, for the shapes that real loops give."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.report.by_hand import Trace, collective
from tests.report.checks import found, note


@pytest.fixture
def times(report, tmp_path):
    """Rank 0's figures for one step of 100 ms, without the zeros."""

    def run(trace):
        trace.add("rank", "rank 0", 0, 100, step=0)
        row = report(trace.write(tmp_path))["by_rank"][0]
        held = {name: row[f"{name}_ms"] for name in ("paused", "waiting", "communication")}
        return {name: pytest.approx(ms) for name, ms in {**row["phases_ms"], **held}.items() if ms}

    return run


def laid_out(*spans, ranks=1):
    trace = Trace(ranks)
    for span in spans:
        trace.add(*span, step=0)
    return trace


def test_closure_is_not_the_optimizers_time(times):
    trace = laid_out(
        ("phase", "optimizer", 0, 90), ("phase", "forward", 10, 30), ("phase", "backward", 30, 70)
    )
    assert times(trace) == {"forward": 20, "backward": 40, "optimizer": 30, "other": 10}


def test_users_span_is_a_phase_only_outside_the_phases(times):
    trace = laid_out(
        ("user", "train_step", 10, 130), ("phase", "forward", 20, 60), ("user", "attention", 30, 50)
    )
    assert times(trace) == {"forward": 40, "train_step": 50, "other": 10}


def test_folded_calls_count_their_busy_time(times):
    trace = laid_out(("phase", "forward", 0, 10), ("phase", "backward", 50, 60))
    trace.add("phase", "forward", 20, 90, {"torch.calls": 40, "torch.busy_ns": 25_000_000}, step=0)
    assert times(trace) == {"forward": 35, "backward": 10, "other": 55}


def test_pauses_are_taken_out_of_phases_whatever_trace_they_are_in(times):
    trace = laid_out(("phase", "forward", 0, 50), ("pause", "gc", 10, 30, {"torch.pause.cause": "gc"}))
    trace.add("setup", "fully_shard", 60, 70, trace=5)
    assert times(trace) == {"forward": 30, "paused": 30, "other": 40}


def test_backward_waits_only_after_its_last_bucket(times):
    trace = laid_out(("phase", "backward", 0, 100), ranks=2)
    for sequence, (start, end) in enumerate([(10, 40), (60, 100)]):
        trace.add("collective", "all_reduce", start, end, collective(sequence), step=0)
        trace.add("collective", "all_reduce", end - 5, end, collective(sequence), step=0, rank=1)
    assert times(trace) == {"backward": 60, "waiting": 35, "communication": 5}


def test_tensor_parallel_reductions_all_block(times):
    trace = laid_out(("phase", "forward", 0, 20), ("phase", "backward", 20, 100))
    for sequence, start in enumerate([5, 30, 60]):
        trace.add("collective", "all_reduce", start, start + 10, collective(sequence), step=0)
    assert times(trace) == {"forward": 10, "backward": 60, "waiting": 30}


def test_asynchronous_call_blocks_only_after_the_work_that_it_overlaps(times):
    trace = laid_out(("collective", "broadcast", 0, 80, collective(0)), ("phase", "forward", 1, 50))
    assert times(trace) == {"forward": 49, "waiting": 30, "other": 21}


def test_send_that_ends_during_the_next_microbatch_blocks_nothing(times):
    trace = laid_out(("collective", "send", 0, 40, collective(0, peer=1)), ("phase", "forward", 1, 100))
    assert times(trace) == {"forward": 99, "waiting": 1}


def test_untimed_bucket_is_waited_for_until_backward_ends(times):
    untimed = {**collective(0), "torch.timing": "launch_only"}
    trace = laid_out(("phase", "backward", 0, 100), ("collective", "all_reduce", 70, 70.01, untimed))
    assert times(trace) == {"backward": 70, "waiting": 30}


def test_without_collectives_the_rank_that_waits_is_not_blamed(report, tmp_path):
    trace = Trace(ranks=2)
    for step in range(20):
        for rank, loaded in enumerate([1, 31]):
            at = step * 100
            trace.add("rank", "rank", at, at + 100, rank=rank, step=step)
            trace.add("phase", "data", at, at + loaded, rank=rank, step=step)
            trace.add("phase", "backward", at + loaded, at + 100, rank=rank, step=step)
    result = report(trace.write(tmp_path))
    assert found(result) == [("straggler", [1], "data")]
    assert "backward and the time outside any span may include waiting" in note(
        result, "Not every collective"
    )


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ((), ("straggler", [1], "other")),
        (("user", "log"), ("straggler", [1], "log")),
        (("pause", "checkpoint"), ("pause", [1], "checkpoint")),
    ],
)
def test_time_between_steps_marked_by_hand_counts(report, tmp_path, between, expected):
    trace = Trace(ranks=2)
    for step in range(20):
        at = step * 100
        for rank in (0, 1):
            trace.add("rank", "rank", at, at + 50, rank=rank, step=step)
            trace.add(
                "collective",
                "barrier",
                at + 50 + 45 * rank,
                at + 100,
                collective(step),
                rank=rank,
                trace=step + 1,
            )
        if between:
            trace.add(*between, at + 50, at + 95, rank=1, trace=step + 100)
    assert found(report(trace.write(tmp_path))) == [expected]


def test_straggler_is_traced_to_the_layer_and_the_batch(report, tmp_path):
    trace = Trace(ranks=2)
    for step in range(10):
        for rank, extra in enumerate([0, 40]):
            at, place = step * 100, {"rank": rank, "step": step}
            trace.add("rank", "rank", at, at + 100, {"torch.batch.shape": [8, 20 + extra]}, **place)
            forward = trace.add("phase", "forward", at, at + 20 + extra, **place)
            trace.add("collective", "barrier", at + 20 + extra, at + 100, collective(step), **place)
            trace.add("module", "embed", at, at + 10, parent=forward, **place)
            trace.add("module", "layers.3", at + 10, at + 20 + extra, parent=forward, **place)
    verdict = report(trace.write(tmp_path))["verdict"]
    assert "inside layers.3" in verdict
    assert "3.0 times as large" in verdict


def test_first_error_and_spans_left_out_are_noted(report, tmp_path):
    trace = Trace()
    trace.add("rank", "rank 0", 0, 100, {"torch.left_out.spans": 12}, step=4, error="boom")
    trace.add("phase", "forward", 0, 50, step=4, error="out of memory\nmore")
    result = report(trace.write(tmp_path))
    assert note(result, "failed") == "2 spans failed, first forward of step 4 on rank 0: out of memory"
    assert "12 spans" in note(result, "left out")


KINDS = [("phase", "forward"), ("phase", "backward"), ("user", "mine"), ("pause", "gc"), ("module", "layer")]
KINDS += [("collective", "all_reduce"), ("collective", "send"), ("setup", "setup"), ("stall", "stall")]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from(KINDS), st.integers(-20, 120), st.integers(0, 80)), max_size=10))
def test_any_spans_add_up_to_the_step(times, spans):
    parts = times(laid_out(*((*kind, start, start + length) for kind, start, length in spans)))
    assert sum(part.expected for part in parts.values()) == pytest.approx(100)
    assert all(part.expected > 0 for part in parts.values())
