"""Where a run's wall time went, and which loss the verdict leads with."""

import pytest

from tests.report.by_hand import Trace
from tests.report.checks import about, found, note
from tests.report.synthetic import Delay, Job

HOST_CLOCK = {"torch.clock_fallback": "unsupported_accelerator"}


def loop(steps=20, begin=0, length=100, data=1, values=(), number=lambda step: step, trace=None):
    """One rank's steps: data, 10 ms each of forward and backward, and the rest outside any span."""
    trace = trace or Trace()
    for step in range(steps):
        at, place = begin + step * length, {"step": number(step)}
        trace.add("rank", "rank 0", at, at + length, **place)
        trace.add("phase", "data", at, at + data, **place)
        trace.add("phase", "forward", at + data, at + data + 10, values, **place)
        trace.add("phase", "backward", at + data + 10, at + data + 20, values, **place)
    return trace


def spent(report):
    return {cause: ms for cause, ms in report["wall_time_ms"].items() if ms}


def test_each_cause_gets_its_time(report, tmp_path):
    trace = loop(10, begin=1000, length=22)
    loop(10, begin=1720, length=22, number=lambda step: step + 10, trace=trace)
    trace.add("setup", "init_process_group", 0, 400, trace=1)
    trace.add("rank", "rank 0", 1220, 1520, {"torch.pass": "eval"}, trace=2)
    trace.add("pause", "torch.save", 1520, 1670, {"torch.pause.cause": "checkpoint"}, trace=3)
    trace.add("pause", "compile", 1001, 1009, {"torch.pause.cause": "compile"}, step=0)
    trace.add("user", "upload", 1940, 2000, trace=4)
    result = report(trace.write(tmp_path))
    expected = {"startup": 1000, "training": 432, "evaluation": 300, "checkpoint": 150, "compile": 8}
    assert spent(result) == {**expected, "between_steps": 50, "shutdown": 60}
    assert result["goodput"] == 432 / 2000


def test_restart_repeated_steps_and_a_hang_add_up_to_the_run(simulated):
    report = simulated(Job(steps=31, hang=(1, 30, "data")), Job(first_step=20, start_s=500, attempt="second"))
    first, second = report["attempts"]
    whole = second["start_unix_ms"] + second["duration_ms"] - first["start_unix_ms"]
    assert sum(report["wall_time_ms"].values()) == pytest.approx(whole)
    times = {"stall": 360_000, "restart": 136_500, "repeated_steps": 1030, "training": 50 * 103}
    assert {cause: report["wall_time_ms"][cause] for cause in times} == pytest.approx(times, rel=0.03)


def test_healthy_run_says_where_a_step_goes(simulated):
    report = simulated(Job(finishes=True))
    assert report["verdict"] == (
        "No rank is slow or stuck: a typical step takes 103 ms, with 54% in backward, 29% in forward and "
        "8% in optimizer."
    )
    assert report["goodput"] > 0.85


def test_verdict_leads_with_a_larger_loss_that_is_no_finding(simulated):
    report = simulated(Job(delays=[Delay("data", 30, [1])], pauses=[Delay("compile", 9000, [0, 1], [0])]))
    assert found(report) == [("straggler", [1], "data")]
    assert "of the run, 9.0 s, went on compilation. Rank 1 is slow in data" in report["verdict"]


@pytest.mark.parametrize("name", ["other", "log_metrics"])
def test_time_outside_the_training_phases_is_a_hotspot(report, tmp_path, name):
    trace = loop(length=1000)
    for step in range(20) if name != "other" else ():
        trace.add("user", name, step * 1000 + 21, step * 1000 + 1000, step=step)
    result = report(trace.write(tmp_path))
    assert found(result) == [("hotspot", [], name)]
    assert (result["findings"][0]["cost_ms_per_step"], result["ideal_step_ms"]) == (979, 21)
    assert "98% of the time" in result["verdict"]


def test_hotspot_on_all_ranks_does_not_hide_a_straggler(simulated):
    report = simulated(Job(delays=[Delay("other", 200, [0, 1]), Delay("forward", 30, [1])]))
    assert found(report) == [("hotspot", [], "other"), ("straggler", [1], "forward")]
    assert [finding["cost_ms_per_step"] for finding in report["findings"]] == [about(202), about(30)]


def test_time_between_a_lone_processs_marked_steps_is_a_hotspot(report, tmp_path):
    trace = Trace()
    for step in range(20):
        trace.add("rank", "rank 0", step * 100, step * 100 + 10, step=step)
        trace.add("user", "log", step * 100 + 10, step * 100 + 100, trace=step + 1)
    result = report(trace.write(tmp_path))
    assert (found(result), result["step_ms"]) == ([("hotspot", [], "log")], 10)


@pytest.mark.parametrize("where", ["traces of their own", "the first step"])
def test_batches_skipped_on_resuming_are_a_hotspot_and_not_input_bound(report, tmp_path, where):
    if where == "the first step":
        trace = loop(begin=6022, length=22, number=lambda step: step + 1)
        trace.add("rank", "rank 0", 0, 6022, step=0)
        trace.add("phase", "data", 0, 6001, {"torch.calls": 601, "torch.busy_ns": 6 * 10**9}, step=0)
    else:
        trace = loop(begin=6000, length=22)
        for fetch in range(600):
            trace.add("phase", "data", fetch * 10, fetch * 10 + 10, trace=5000 + fetch)
    result = report(trace.write(tmp_path))
    assert found(result) == [("hotspot", [], "data")]
    assert result["verdict"].startswith("The job spent 6.0 s fetching 600 batches")


def test_restarting_workers_are_one_finding_with_their_first_batch(simulated):
    epochs = range(15, 90, 15)
    delays = [Delay("data", 800, [0], epochs), Delay("other", 70, [0], epochs)]
    report = simulated(Job(ranks=1, steps=90, delays=delays, pauses=[Delay("loader_start", 60, [0], epochs)]))
    assert found(report) == [("pause", [0], "loader_start")]
    assert report["findings"][0]["cost_ms_per_step"] == about(5 * 930 / 90)
    assert report["wall_time_ms"]["loader_start"] == about(5 * 930)
    assert "persistent_workers" in report["verdict"]


def test_wall_time_of_chosen_steps_does_not_reach_to_the_jobs_end(report, tmp_path):
    trace = loop()
    trace.add("process", "process", 60_000, 60_001, {"torch.process.outcome": "finished"}, trace=7)
    result = report(trace.write(tmp_path), "--steps", "5:10")
    assert result["goodput"] == 1
    assert result["wall_time_ms"]["training"] == about(5 * result["step_ms"])


def test_hosts_clock_beside_an_accelerator_blames_no_phase(report, tmp_path):
    assert found(report(loop(data=79).write(tmp_path))) == [("input_bound", [], "data")]
    result = report(loop(data=79, values=HOST_CLOCK).write(tmp_path))
    assert (result["findings"], result["ideal_step_ms"]) == ([], None)
    assert "host's clock" in result["verdict"]
    assert "blames no phase" in note(result, "ROCm")


def test_hosts_clock_still_shows_that_steps_became_slower(report, tmp_path):
    trace = loop(data=79, values=HOST_CLOCK)
    loop(begin=2000, length=200, data=179, number=lambda step: step + 20, trace=trace)
    result = report(trace.write(tmp_path))
    assert found(result) == [("slowdown", [], "step")]
    assert result["findings"][0]["cost_ms_per_step"] == about(50)
    assert not any("data" in step["cause"] for step in result["slowest_steps"])


@pytest.mark.parametrize(
    "number", [lambda step: 8 * step, lambda step: 4096 * step + step**2], ids=["8", "tokens"]
)
@pytest.mark.parametrize("gap", [0, 70])
def test_numbers_that_advance_in_strides_are_not_missing_steps(report, tmp_path, number, gap):
    trace = Trace()
    for step in range(20):
        trace.add("rank", "rank 0", step * 100, step * 100 + 100 - gap, step=number(step))
    result = report(trace.write(tmp_path))
    assert (result["steps_run"], result["warm_up_steps"], result["notes"]) == (20, 2, [])


def test_dropped_steps_are_named_and_count_as_training(report, tmp_path):
    trace = loop(10, length=22)
    loop(10, begin=22 * 25, length=22, number=lambda step: step + 25, trace=trace)
    result = report(trace.write(tmp_path))
    assert "without steps 10-24: they were dropped on the way" in note(result, "Steps are missing")
    assert (result["steps_run"], result["goodput"]) == (35, 1)


@pytest.mark.parametrize(("file_number", "warm_up"), [(1, 2), (7, 0)], ids=["resumed", "removed"])
def test_first_steps_that_max_disk_removed_leave_no_warm_up(report, tmp_path, file_number, warm_up):
    written = loop(length=22, number=lambda step: step + 233).write(tmp_path)
    written.rename(tmp_path / f"rank0-0123abcd-{file_number:04}.steps-233-252.jsonl")
    result = report(tmp_path)
    assert result["warm_up_steps"] == warm_up
    removed = ["Steps up to 232 are gone: max_disk removed them. The report begins at step 233."]
    assert result["notes"] == ([] if warm_up else removed)
