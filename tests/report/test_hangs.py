import pytest

from tests.report.by_hand import Trace, collective
from tests.report.checks import found
from tests.report.synthetic import Delay, Job


@pytest.mark.parametrize("style", ["ddp", "fsdp"])
@pytest.mark.parametrize("phase", ["data", "backward", "other"])
def test_stuck_rank_is_named_with_its_place(simulated, style, phase):
    report = simulated(Job(ranks=3, style=style, hang=(1, 12, phase), delays=[Delay("forward", 30, [2])]))
    assert found(report) == [("hang", [1], phase), ("straggler", [2], "forward")]
    hang = report["findings"][0]
    assert (hang["cost_ms_per_step"], hang["steps"]) == (None, [12])
    assert hang["details"]["waiting_ranks"] == [0, 2]
    assert "/job/train.py:12 in stuck" in report["verdict"]
    assert "6.0 min" in report["verdict"]


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("style", ["ddp", "fsdp"])
@pytest.mark.parametrize(("how", "words"), [("skip", "skipped a collective"), ("die", "never arrived")])
def test_rank_that_skips_a_collective_or_dies(simulated, ranks, style, how, words):
    report = simulated(Job(ranks=ranks, style=style, hang=(0, 12, how)))
    assert [(kind, ranks) for kind, ranks, _ in found(report)] == [("hang", [0])]
    assert words in report["verdict"]


def test_hang_of_an_earlier_attempt_says_so(simulated):
    report = simulated(Job(hang=(1, 12, "data")), Job(first_step=10, start_s=500, attempt="second"))
    assert found(report) == [("hang", [1], "data"), ("restart", [], "other")]
    assert "earlier attempt" in report["verdict"]


def stall(trace, rank, open_spans, pending, step=None, end=5000):
    values = {"torch.stall.open_spans": open_spans, "torch.stall.collective.pending": pending}
    values |= {"torch.stall.collective.op": "all_reduce", "torch.stall.collective.group": "0"}
    trace.add(
        "stall", "stall", 100, end, {**values, "torch.stall.collective.sequence": 7}, rank=rank, step=step
    )


def test_stall_that_recovers_is_one_pause(report, tmp_path):
    trace = Trace(ranks=2)
    for end in (2000, 5000):
        stall(trace, 0, ["backward"], True, step=1, end=end)
        stall(trace, 1, ["data"], False, step=1, end=end)
    for rank in (0, 1):
        trace.add("rank", "rank", 0, 100, rank=rank, step=0)
        trace.add("rank", "rank", 100, 6200, rank=rank, step=1)
    trace.add("collective", "all_reduce", 100, 6150, collective(7), step=1)
    trace.add("phase", "data", 100, 6100, rank=1, step=1)
    result = report(trace.write(tmp_path))
    assert found(result) == [("pause", [1], "data")]
    assert result["findings"][0]["cost_ms_per_step"] == pytest.approx(3000)


def test_stall_during_a_long_compilation_in_warm_up_is_a_pause_with_that_cause(report, tmp_path):
    trace = Trace()
    stall(trace, 0, ["forward", "compile"], False, step=0)
    trace.add("pause", "compile", 100, 6000, {"torch.pause.cause": "compile"}, step=0)
    for step, (start, end) in enumerate([(0, 6100), (6100, 6200), (6200, 6300)]):
        trace.add("rank", "rank", start, end, step=step)
    result = report(trace.write(tmp_path))
    assert found(result) == [("pause", [0], "compile")]
    assert "stalled on compilation for 5.9 s" in result["verdict"]


def test_collective_that_completes_at_last_is_a_pause_of_no_rank(report, tmp_path):
    trace = Trace(ranks=2)
    for rank in (0, 1):
        stall(trace, rank, ["backward"], True, step=0)
        trace.add("collective", "all_reduce", 100, 6100, collective(7), step=0, rank=rank)
        trace.add("rank", "rank", 0, 6200, rank=rank, step=0)
    result = report(trace.write(tmp_path))
    assert found(result) == [("pause", [], "backward")]
    assert result["findings"][0]["cost_ms_per_step"] == pytest.approx(6000)


def test_timeout_that_ends_the_job_is_no_recovery(report, tmp_path):
    trace = Trace(ranks=2)
    stall(trace, 0, ["backward"], True, step=1)
    stall(trace, 1, ["data"], False, step=1)
    trace.add("collective", "all_reduce", 100, 9000, collective(7), step=1, error="timed out")
    trace.add("rank", "rank", 0, 9001, step=1)
    trace.add("rank", "rank", 0, 9002, step=1, rank=1)
    (hang,) = report(trace.write(tmp_path))["findings"]
    assert (hang["kind"], hang["ranks"], hang["details"]["waiting_ranks"]) == ("hang", [1], [0])


def test_waiting_for_an_evaluation_that_goes_on_is_no_hang(report, tmp_path):
    trace = Trace(ranks=2)
    stall(trace, 1, ["backward"], True, step=1)
    trace.add("phase", "forward", 4800, 4900, trace=5)
    assert found(report(trace.write(tmp_path))) == [("pause", [0], "eval")]


def test_hosts_that_ran_ahead_of_one_unfinished_collective_blame_no_rank(report, tmp_path):
    trace = Trace(ranks=3)
    for rank, (step, phase) in enumerate([(2, "forward"), (1, "backward"), (1, "backward")]):
        trace.add("phase", "forward", 0, 50, {"torch.device.stream": 7}, rank=rank, step=1)
        stall(trace, rank, [phase], True, step=step)
    result = report(trace.write(tmp_path))
    assert [(kind, ranks) for kind, ranks, _ in found(result)] == [("hang", [])]
    assert "Every rank entered all_reduce #7" in result["verdict"]


def test_collective_that_all_entered_blames_no_rank(report, tmp_path):
    trace = Trace(ranks=2)
    for rank in (0, 1):
        stall(trace, rank, ["backward"], True, step=1)
    result = report(trace.write(tmp_path))
    assert found(result) == [("hang", [], "backward")]
    assert "network" in result["verdict"]


def test_hang_of_1024_ranks_fits_on_a_screen(command, tmp_path):
    trace = Trace(ranks=1024)
    for rank in range(1024):
        values = {"torch.stall.collective.op": "all_reduce", "torch.stall.collective.pending": rank != 700}
        line = 7 if rank == 700 else 20 + rank % 2
        values["code.stacktrace"] = f'  File "/job/train.py", line {line}, in main\n    wait()\n    ^^^^^^\n'
        values["code.stacktrace"] += '  File "/lib/site-packages/torch.py", line 1, in call\n    call()\n' * 9
        trace.add("stall", "stall", 100, 5000, values, rank=rank, step=3)
    lines = command(trace.write(tmp_path)).stdout.splitlines()
    assert lines[0].startswith("Stuck. Rank 700 is stuck")
    assert (len(lines) < 40, max(map(len, lines)) < 330) == (True, True)
    stacks = [line.split(", ")[1] for line in lines if '/job/train.py"' in line]
    assert stacks == ["line 7", "line 21", "line 20"]
