"""Sampled runs, whose exported steps may be just those that log or save."""

from dataclasses import replace

import pytest

from tests.report.by_hand import Trace
from tests.report.checks import about, found, note
from tests.report.synthetic import Delay, Job

LOGS = Job(steps=190, sample_every=20, delays=[Delay("other", 60, [0, 1], range(0, 190, 20))])
FAULTS = {
    "none": {},
    "logging in the sampled steps": {"delays": [Delay("other", 400, [0, 1], range(0, 190, 20))]},
    "a straggler in data": {"delays": [Delay("data", 30, [1])]},
    "a straggler in backward": {"delays": [Delay("backward", 30, [1])]},
    "a straggler under FSDP": {"style": "fsdp", "delays": [Delay("forward", 30, [1])]},
    "steps kept for being slow": {"delays": [Delay("data", 300, [1], range(7, 190, 10))]},
    "checkpoints in unsampled steps": {"pauses": [Delay("checkpoint", 80, [0], range(9, 190, 10))]},
    "a late start": {"first_step": 13},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_totals_give_the_report_of_the_whole_run(report, tmp_path, fault):
    job = Job(steps=190, **FAULTS[fault])
    whole = report(job.write(tmp_path / "whole"))
    sampled = report(replace(job, sample_every=20, totals=True).write(tmp_path / "sampled"))
    assert (found(sampled), sampled["steps_run"]) == (found(whole), 190)
    for field in ("step_ms", "ideal_step_ms", "goodput"):
        assert sampled[field] == pytest.approx(whole[field], rel=0.04), field
    assert sampled["wall_time_ms"] == pytest.approx(whole["wall_time_ms"], rel=0.03, abs=500)
    for ours, theirs in zip(sampled["findings"], whole["findings"], strict=True):
        assert ours["cost_ms_per_step"] == about(theirs["cost_ms_per_step"])
    for ours, theirs in zip(sampled["by_rank"], whole["by_rank"], strict=True):
        assert ours["phases_ms"] == pytest.approx(theirs["phases_ms"], rel=0.05, abs=1)
    assert "count by their totals" in note(sampled, "sampled")


def test_without_totals_the_gaps_tell_that_sampled_steps_are_not_typical(simulated):
    report = simulated(LOGS)
    assert (report["step_ms"], report["findings"]) == (pytest.approx(104, rel=0.03), [])
    assert "do not show a typical step" in note(report, "sampled")


def test_totals_of_a_closure_are_divided_as_in_the_sampled_step(report, tmp_path):
    trace = Trace()
    totals = {"steps": 9, "total_ns": 450 * 10**6, "median_ns": 50 * 10**6}
    totals |= {"span_names": ["phase/optimizer"], "span_ns": [360 * 10**6]}
    for place in range(5):
        at, step = place * 550, place * 10
        values = {f"torch.unsampled.{key}": value for key, value in totals.items() if place}
        trace.add("rank", "rank 0", at, at + 100, {"torch.sample_every": 10, **values}, step=step)
        trace.add("phase", "optimizer", at, at + 40, step=step)
        trace.add("phase", "forward", at, at + 30, step=step)
        trace.add("user", "log", at + 40, at + 90, step=step)
    result = report(trace.write(tmp_path))
    phases = {phase: ms for phase, ms in result["by_rank"][0]["phases_ms"].items() if ms}
    assert (result["step_ms"], phases) == (50, {"forward": 30, "optimizer": 10, "log": 5, "other": 10})
