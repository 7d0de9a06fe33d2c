"""The line of code behind a finding: in real jobs, and from samples laid out by hand."""

import json
import re
from pathlib import Path

import pytest

from tests import simcuda
from tests.report.synthetic import Delay, Job
from tests.support.device_jobs import DeviceJobs
from tests.support.processes import Jobs
from tests.support.traces import read_directory

SCRIPT = Path(__file__).with_name("slow_lines.py")
SCENARIOS = {
    "dataset": ("straggler", "decode"),
    "worker": ("straggler", "decode"),
    "holds_gil": ("straggler", "forward"),
    "hook": ("straggler", "<lambda>"),
    "thread": ("straggler", "prefetch"),
    "logging": ("straggler", "log_metrics"),
    "hotspot": ("hotspot", "log_metrics"),
    "some_steps": ("slow_steps", "log_metrics"),
    "collects": ("pause", "log_metrics"),
    "saves": ("pause", "log_metrics"),
}


def line_of(scenario):
    lines = SCRIPT.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if re.search(rf"  # .*\b{scenario}\b", line))


def first(report, kind):
    return next(finding for finding in report["findings"] if finding["kind"] == kind)


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("lines"))
    try:
        jobs.ranks(2, SCRIPT, json.dumps([*SCENARIOS, "unsampled"]))
    finally:
        jobs.close()
    return jobs.directory / "traces"


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_slow_line_comes_first(report, traces, scenario):
    (kind, function), line = SCENARIOS[scenario], line_of(scenario)
    finding = first(report(traces, "--run", scenario), kind)
    assert finding["code"][0] == {"file": str(SCRIPT), "line": line, "function": function}
    assert f"in `{function}` at slow_lines.py:{line}" in finding["message"]


def test_a_rate_of_zero_takes_no_samples(report, traces):
    assert first(report(traces, "--run", "unsampled"), "straggler")["code"] == []
    assert not any("torch.stacks" in span.attributes for span in read_directory(traces / "unsampled"))


@pytest.mark.parametrize("scenario", ["dataset", "worker"])
def test_a_slow_span_names_its_line(traces, scenario):
    named = [
        span
        for span in read_directory(traces / scenario).named("data")
        if "code.file.path" in span.attributes
    ]
    places = {(span["torch.rank"], span["code.function.name"], span["code.line.number"]) for span in named}
    assert (1, "decode", line_of(scenario)) in places
    assert (0, "decode", line_of(scenario)) not in places


@pytest.mark.parametrize(("scenario", "call"), [("dataset", ".backward()"), ("logging", "all_reduce")])
def test_a_line_that_waits_for_a_peer_is_not_blamed(traces, scenario, call):
    lines, spans = SCRIPT.read_text().splitlines(), read_directory(traces / scenario)
    named = [
        span["code.line.number"]
        for span in spans
        if "code.line.number" in span.attributes and not span["torch.rank"]
    ]
    # A busy machine can make any line slow now and then.
    assert sum(call in lines[number - 1] for number in named) < 5


def test_no_variable_or_source_text_is_recorded(traces):
    everything = str([span.attributes for span in read_directory(traces / "dataset")])
    assert "decode" in everything
    assert not re.search("hunter2|password|monotonic", everything)


@pytest.mark.simulator
def test_a_line_that_waits_for_the_device_is_not_blamed(report, jobs):
    script = """
        import time, torch, otel_torch
        from tests.simcuda import controls

        otel_torch.instrument()
        weight = torch.nn.Parameter(torch.ones(4, device="cuda"))
        optimizer = torch.optim.SGD([weight])
        for step in range(20):
            with otel_torch.step():
                loss = weight.sum()
                loss.backward()
                controls.kernel(400_000_000 if step % 5 == 4 else 20_000_000)
                loss.item()
                optimizer.step()
    """
    spans = DeviceJobs(jobs, simcuda.preload())(script).spans
    assert first(report(jobs.directory / "traces"), "slow_steps")["code"] == []
    assert any("(waiting)" in span.attributes.get("torch.stacks", "") for span in spans)
    assert not any(span.attributes.get("code.line.number") == 13 for span in spans)


def sampled(slow, usual="50 forward\n 50 forward:10 /job/model.py"):
    """Rank 1 loses 100 ms in forward."""
    return Job(
        delays=[Delay("forward", 100, [1])], values=lambda rank, _: {"torch.stacks": slow if rank else usual}
    )


def test_a_line_that_is_as_slow_on_the_peers_is_not_blamed(simulated):
    usual = "300 forward\n 300 attend:10 /job/model.py"
    slow = (
        "400 forward\n 300 attend:10 /job/model.py\n 100 route:20\n  100 sort:5 site-packages/numpy/core.py"
    )
    finding = first(simulated(sampled(slow, usual)), "straggler")
    assert [(code["function"], code["line"]) for code in finding["code"]] == [("route", 20), ("sort", 5)]


def test_a_hotspot_is_not_given_the_line_of_a_slow_rank(simulated):
    usual = "300 other\n 300 log:10 /job/train.py"
    slow = "1000 other\n 300 log:10 /job/train.py\n 700 upload:20"
    job = Job(
        delays=[Delay("other", 300, [0, 1]), Delay("other", 700, [1])],
        values=lambda rank, _: {"torch.stacks": slow if rank else usual},
    )
    report = simulated(job)
    assert first(report, "hotspot")["code"][0]["function"] == "log"
    assert first(report, "straggler")["code"][0]["function"] == "upload"


def test_a_thread_that_is_as_busy_on_the_peers_is_not_blamed(simulated):
    usual = "50 (threads that hold the GIL)\n 50 prefetch:5 /job/data.py\n50 forward\n 50 attend:10"
    slow = "150 (threads that hold the GIL)\n 150 prefetch:5 /job/data.py\n150 forward\n 150 attend:10"
    assert first(simulated(sampled(slow, usual)), "straggler")["code"][0]["function"] == "attend"


def test_samples_that_the_gil_moved_are_not_called_exact(simulated):
    slow = "150 forward\n 50 forward:10 /job/model.py\n 100 route:20\n  100 (just before)"
    assert "in `route` just before model.py:20" in first(simulated(sampled(slow)), "straggler")["message"]


@pytest.mark.parametrize(
    "damaged", ["", "forward", "  5 deep:1 x", "9" * 5000 + " forward", 7, "1 a\n 9 b:1"]
)
def test_damaged_samples_leave_the_finding_whole(simulated, damaged):
    finding = first(simulated(sampled(damaged)), "straggler")
    assert (finding["ranks"], finding["code"]) == ([1], [])
