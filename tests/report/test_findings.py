"""What the report says of simulated jobs, whose true costs are known."""

from dataclasses import replace

import pytest

from tests.report.checks import about, found, note
from tests.report.otlp import EPOCH, MS, otlp_span, write_lines
from tests.report.synthetic import Delay, Job

PHASES = ("data", "forward", "backward", "optimizer", "other")


@pytest.mark.parametrize("style", ["ddp", "fsdp"])
@pytest.mark.parametrize("phase", PHASES)
def test_steady_delay(simulated, style, phase):
    report = simulated(Job(ranks=3, style=style, delays=[Delay(phase, 30, [2])]))
    assert found(report) == [("straggler", [2], phase)]
    assert report["findings"][0]["cost_ms_per_step"] == about(30)
    assert report["verdict"].startswith("Rank 2 is slow")
    assert (report["run_id"], report["steps"], report["ranks"]) == ("synthetic", 30, [0, 1, 2])


@pytest.mark.parametrize("style", ["ddp_on_streams", "fsdp_on_streams"])
@pytest.mark.parametrize("phase", ["data", "optimizer", "other"])
def test_steady_delay_with_collectives_on_streams(simulated, style, phase):
    report = simulated(Job(style=style, delays=[Delay(phase, 40, [1])]))
    assert found(report) == [("straggler", [1], phase)]
    assert report["findings"][0]["cost_ms_per_step"] == about(40)


@pytest.mark.parametrize("style", ["ddp_on_streams", "fsdp_on_streams"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_slow_device_among_streams_costs_at_least_what_is_said(simulated, style, phase):
    report = simulated(Job(ranks=4, style=style, delays=[Delay(phase, 30, [1])]))
    assert found(report) == [("straggler", [1], phase)]
    assert report["findings"][0]["cost_ms_per_step"] <= 30 * 1.05
    assert note(report, "lower bound")


def test_rank_that_comes_last_to_collectives_on_streams_is_named(simulated):
    report = simulated(Job(style="ddp_on_streams", delays=[Delay("backward", 30, [1])]))
    assert "Rank 1 came last" in note(report, "lower bound")


def test_lead_that_prefetching_hides_is_counted_once(simulated):
    """A rank that is 2 ms behind makes every later gather 2 ms longer on the others, at no cost."""
    assert simulated(Job(style="fsdp_on_streams", delays=[Delay("forward", 2, [1])]))["findings"] == []


def test_waiting_is_told_from_working(simulated):
    healthy, slow = simulated(Job(delays=[Delay("data", 30, [1])]))["by_rank"]
    assert healthy["phases_ms"]["backward"] == about(slow["phases_ms"]["backward"]) == 56
    assert (healthy["waiting_ms"], slow["working_ms"] - healthy["working_ms"]) == (about(27.5), about(30))
    assert slow["waiting_ms"] < 1
    # Of two buckets of 2.5 ms, the first travels during backward.
    assert (slow["communication_ms"], slow["hidden_communication_ms"]) == (about(2.5), about(2.5))


def test_delay_on_every_tenth_step_counts_the_one_in_warm_up(simulated):
    report = simulated(Job(steps=40, delays=[Delay("optimizer", 200, [1], range(0, 40, 10))]))
    assert found(report) == [("straggler", [1], "optimizer")]
    (finding,) = report["findings"]
    assert (finding["steps"], finding["cost_ms_per_step"]) == ([0, 10, 20, 30], about(20))
    assert "once every 10 steps" in finding["message"]
    slowest = report["slowest_steps"][:3]
    assert sorted(step["step"] for step in slowest) == [10, 20, 30]
    assert all(step["ranks"] == [1] and "in optimizer" in step["cause"] for step in slowest)
    assert {step["trace_id"] for step in slowest} == set(finding["trace_ids"])


def test_delay_between_steps_is_charged_to_its_own_step(simulated):
    report = simulated(Job(delays=[Delay("other", 300, [1], [7, 14, 21])]))
    assert sorted(step["step"] for step in report["slowest_steps"] if step["duration_ms"] > 200) == [
        7,
        14,
        21,
    ]


@pytest.mark.parametrize("stay", [1, 15])
def test_moving_delay_costs_in_full(simulated, stay):
    report = simulated(Job(delays=[Delay("forward", 40, lambda step: [step // stay % 2])]))
    assert found(report) == [("straggler", [0, 1], "forward")]
    (finding,) = report["findings"]
    assert finding["cost_ms_per_step"] == about(40)
    assert finding["details"]["steps_by_rank"]["1"][-1] == 29
    assert "moves among ranks 0 and 1" in finding["message"]


def test_two_faults_come_costliest_first_and_share_their_overlap(simulated):
    report = simulated(Job(delays=[Delay("data", 20, [0]), Delay("backward", 50, [1])]))
    assert found(report) == [("straggler", [1], "backward"), ("straggler", [0], "data")]
    assert [finding["cost_ms_per_step"] for finding in report["findings"]] == [about(40), about(10)]
    assert [f["details"]["saved_alone_ms"] for f in report["findings"]] == [
        about(30),
        pytest.approx(0, abs=1),
    ]
    assert report["step_ms"] - report["ideal_step_ms"] == about(50)
    assert "mending it alone would save next to nothing" in report["findings"][1]["message"]


def test_slow_machine_is_one_finding_although_it_is_half_the_job(simulated):
    report = simulated(Job(ranks=16, delays=[Delay("forward", 25, range(8, 16))]))
    assert found(report) == [("straggler", [*range(8, 16)], "forward")]
    assert "Ranks 8-15" in report["verdict"]
    assert report["findings"][0]["details"]["machine"] == "node1"


def test_rank_whose_delays_vary_widely_is_found(simulated):
    delays = [Delay("data", 12 * 1.07**step, [5], [step]) for step in range(3, 40, 3)]
    report = simulated(Job(ranks=8, steps=40, spikes=0.03, delays=delays))
    assert found(report) == [("straggler", [5], "data")]


@pytest.mark.parametrize("seed", range(5))
def test_noise_blames_nobody(simulated, seed):
    report = simulated(Job(ranks=4, steps=50, noise=0.08, spikes=0.05, seed=seed, finishes=True))
    assert report["findings"] == []
    assert report["verdict"].startswith("No rank is slow or stuck")


def test_warm_up_is_no_finding(simulated):
    job = Job(
        delays=[Delay("forward", 5000, [1], [0, 1])], pauses=[Delay("compile", 9000, [0], [0, 1, 2, 3])]
    )
    report = simulated(job)
    assert (report["findings"], report["warm_up_steps"]) == ([], 4)
    assert min(step["step"] for step in report["slowest_steps"]) >= 4


def test_few_steps_give_no_verdict(simulated):
    assert "too early to tell" in simulated(Job(steps=3))["verdict"]


@pytest.mark.parametrize("ranks", [1, 4])
def test_evenly_input_bound_job_blames_no_rank(simulated, ranks):
    report = simulated(Job(ranks=ranks, data_ms=100, noise=0.1))
    assert found(report) == [("input_bound", [], "data")]
    assert report["findings"][0]["cost_ms_per_step"] == about(104)


@pytest.mark.parametrize(
    ("cause", "words"), [("eval", "evaluation"), ("checkpoint", "checkpoint"), ("compile", "compilation")]
)
def test_waiting_for_one_ranks_pause_is_no_straggler(simulated, cause, words):
    report = simulated(Job(ranks=3, pauses=[Delay(cause, 500, [0], [9, 14, 19, 24])]))
    assert found(report) == [("pause", [0], cause)]
    assert report["findings"][0]["cost_ms_per_step"] == about(2000 / 30)
    assert words in report["verdict"]


def test_evaluating_on_every_rank_is_no_finding(simulated):
    report = simulated(Job(pauses=[Delay("eval", 500, [0, 1], [9, 19])]))
    assert report["findings"] == []
    assert [(row["name"], row["calls"]) for row in report["outside_steps"]] == [("eval", 4), ("forward", 4)]


def test_steps_slow_on_every_rank_blame_none(simulated):
    report = simulated(Job(steps=40, delays=[Delay("other", 150, [0, 1], range(5, 40, 10))]))
    assert found(report) == [("slow_steps", [], "other")]
    assert report["slowest_steps"][0]["cause"].startswith("every rank")


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_long_delay_is_a_slow_step(simulated, ranks):
    report = simulated(Job(ranks=ranks, delays=[Delay("data", 600, [0], [11])]))
    assert found(report) == [("slow_steps", [0], "data")]
    assert report["findings"][0]["steps"] == [11]


def test_uneven_batches_are_named_and_blame_no_rank(simulated):
    assert found(simulated(Job(ranks=4, uneven_batches=0.4))) == [("uneven_batches", [], "forward")]


def test_pipeline_ranks_are_compared_within_their_stage(simulated):
    job = Job(ranks=6, style="pipeline", stage_loads=(0.8, 1.2, 1), delays=[Delay("backward", 40, [1])])
    assert found(simulated(job)) == [("straggler", [1], "backward")]


def test_heavy_stage_is_no_straggler(simulated):
    report = simulated(Job(ranks=2, style="pipeline", stage_loads=(1, 2)))
    assert found(report) == [("stage_imbalance", [1], "backward")]
    assert report["by_rank"][1]["phases_ms"]["data"] is None


@pytest.mark.parametrize(("style", "stages"), [("ddp", (1,)), ("pipeline", (1, 1, 1, 1))])
def test_clock_offsets_are_estimated_and_blame_nobody(simulated, style, stages):
    job = Job(ranks=4, style=style, stage_loads=stages, ranks_per_machine=1, skew_ms=2000)
    report = simulated(job)
    expected = {f"node{rank}": pytest.approx(job.offset_ms(rank), abs=0.2) for rank in range(4)}
    assert report["attempts"][0]["clock_offsets_ms"] == expected
    assert report["findings"] == []
    assert "Jaeger and Tempo do not" in note(report, "skewed")


def test_agreeing_clocks_get_no_warning(simulated):
    assert simulated(Job(ranks=4, ranks_per_machine=1))["notes"] == []


def test_attempts_are_joined_and_the_time_between_them_is_a_cost(simulated):
    first, second = Job(steps=30), Job(steps=30, first_step=20, start_s=63.5, attempt="second")
    report = simulated(first, second)
    assert found(report) == [("restart", [], "other")]
    assert (report["steps"], report["warm_up_steps"]) == (60, 4)
    assert [(a["first_step"], a["last_step"]) for a in report["attempts"]] == [(0, 29), (20, 49)]
    assert report["attempts"][1]["lost_before_ms"] == pytest.approx(61_000, abs=500)
    assert "ran 10 steps again" in report["verdict"]


def test_step_numbers_may_repeat(simulated, tmp_path):
    job = Job(ranks=4, ranks_per_trace=2, delays=[Delay("data", 30, [3])])
    again = replace(job, start_s=4.7, seed=1)
    again.write(tmp_path / "again")
    report = simulated(job)
    assert (report["steps"], len(report["attempts"])) == (60, 1)
    assert found(report) == [("straggler", [3], "data")]


def test_split_traces_are_one_step(simulated):
    job = Job(ranks=12, steps=12, ranks_per_trace=4, delays=[Delay("data", 30, [9])])
    report = simulated(job)
    assert (report["steps"], found(report), report["notes"]) == (12, [("straggler", [9], "data")], [])
    assert set(report["findings"][0]["trace_ids"]) <= {span["traceId"] for span in job.spans()[9]}


@pytest.mark.parametrize("first_slow", [7, 10, 15], ids=["never sampled", "always", "always, off the grid"])
def test_steps_kept_for_being_slow_are_not_typical(simulated, first_slow):
    slow = range(first_slow, 200, 10)
    report = simulated(Job(steps=200, sample_every=5, delays=[Delay("data", 300, [1], slow)]))
    assert found(report) == [("straggler", [1], "data")]
    assert report["findings"][0]["cost_ms_per_step"] == about(30)
    assert (report["step_ms"], report["steps_run"]) == (about(103), about(200))
    assert report["by_rank"][1]["phases_ms"]["data"] == about(34)
    assert "one step in 5" in note(report, "sampled")


def test_fault_with_the_samplings_period_is_not_taken_for_a_steady_one(simulated):
    report = simulated(Job(steps=200, sample_every=10, delays=[Delay("data", 300, [1], range(0, 200, 10))]))
    assert found(report) == [("straggler", [1], "data")]
    assert report["findings"][0]["cost_ms_per_step"] == about(30)


def test_missing_ranks_and_a_missing_root_are_told(report, tmp_path):
    Job(ranks=4, delays=[Delay("forward", 30, [2])]).write(tmp_path)
    (tmp_path / "synthetic" / "rank0-first.jsonl").unlink()
    shortened = tmp_path / "synthetic" / "rank3-first.jsonl"
    job = Job(ranks=4, steps=20, delays=[Delay("forward", 30, [2])])
    job.write(tmp_path / "short")
    (tmp_path / "short" / "synthetic" / shortened.name).rename(shortened)
    result = report(tmp_path / "synthetic")
    assert found(result) == [("straggler", [2], "forward")]
    assert "rank 0, of 4" in note(result, "Ranks are missing")
    assert "rank 3 ends as early as step 19" in note(result, "cut short")


def test_ranks_that_never_agreed_on_an_attempt_are_one_attempt(report, tmp_path):
    job = Job(ranks=3, ranks_per_trace=1, delays=[Delay("data", 30, [1])])
    for rank, spans in job.spans().items():
        values = {"torch.kind": "setup", "torch.rank": rank}
        early = otlp_span(rank + 1, 1, 0, "setup", EPOCH - 9000 * MS, EPOCH - 8000 * MS, values)
        documents = [
            *replace(job, attempt=f"own {rank}").documents(rank, spans),
            *replace(job, attempt=f"early {rank}").documents(rank, [early]),
        ]
        write_lines(tmp_path / f"{rank}.jsonl", documents)
    result = report(tmp_path)
    assert (len(result["attempts"]), result["steps"], result["notes"]) == (1, 30, [])
    assert found(result) == [("straggler", [1], "data")]


def test_slow_steps_that_outlived_max_disk_are_not_typical(report, tmp_path):
    job = Job(steps=200, delays=[Delay("data", 300, [1], range(5, 200, 10))])

    def survives(span):
        (step,) = [int(a["value"]["intValue"]) for a in span["attributes"] if a["key"] == "torch.step"]
        return step >= 185 or step % 10 == 5

    for rank, spans in job.spans().items():
        write_lines(tmp_path / f"{rank}.jsonl", job.documents(rank, list(filter(survives, spans))))
    result = report(tmp_path)
    assert found(result) == [("straggler", [1], "data")]
    assert (result["findings"][0]["cost_ms_per_step"], result["step_ms"]) == (about(30), about(103))
    assert "33 of 195 are here, without steps 6-14, 16-24" in note(result, "Steps are missing")
