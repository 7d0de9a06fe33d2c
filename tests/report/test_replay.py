"""Costs by replay, against what the same simulated job saves without the fault."""

from dataclasses import replace

import pytest

from tests.report.by_hand import Trace, collective
from tests.report.checks import about, found
from tests.report.synthetic import Delay, Job

MEGATRON = Job(
    ranks=8,
    steps=16,
    style="one_f_one_b",
    stage_loads=(1, 1, 1, 1),
    microbatches=8,
    step_ms=2000,
    jitter_ms=0.4,
)


def saved_by(job, **mended):
    return (job.duration_ms() - replace(job, **mended).duration_ms()) / job.steps


def costs(report):
    return [finding["cost_ms_per_step"] for finding in report["findings"]]


def test_healthy_pipeline_blames_nobody_and_is_nearly_ideal(simulated):
    report = simulated(MEGATRON)
    assert report["findings"] == []
    assert report["step_ms"] / report["ideal_step_ms"] == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_slow_device_in_a_pipeline_is_one_finding_and_its_waiters_are_none(simulated, tensor_parallel):
    delays = [Delay("forward", 600, [2]), Delay("backward", 1100, [2])]
    job = replace(MEGATRON, ranks=8 * tensor_parallel, tensor_parallel=tensor_parallel, delays=delays)
    report = simulated(job)
    assert found(report) == [("straggler", [2], "backward")]
    assert "slow in forward and backward" in report["verdict"]
    assert costs(report) == [pytest.approx(saved_by(job, delays=[]), rel=0.08)]
    assert sum(costs(report)) <= 1.02 * (report["step_ms"] - report["ideal_step_ms"])


def test_heavy_stage_costs_what_even_stages_would_save(simulated):
    job = replace(MEGATRON, stage_loads=(1, 1, 1, 1.6))
    report = simulated(job)
    assert found(report) == [("stage_imbalance", [6, 7], "backward")]
    assert costs(report) == [about(saved_by(job, stage_loads=(1.15,) * 4))]


def test_slow_rank_in_a_stage_with_time_to_spare_costs_less_than_its_delay(simulated):
    job = replace(MEGATRON, stage_loads=(1, 0.6, 1, 1), delays=[Delay("forward", 900, [2])])
    (finding,) = [each for each in simulated(job)["findings"] if each["kind"] == "straggler"]
    assert finding["details"]["delay_ms"] == about(900)
    assert finding["details"]["saved_alone_ms"] == about(saved_by(job, delays=[]))
    assert finding["cost_ms_per_step"] < 600


@pytest.mark.parametrize("ranks", [4, 8], ids=["without replicas", "with"])
def test_uneven_sequences_are_found_without_shapes(simulated, ranks):
    job = replace(MEGATRON, ranks=ranks, steps=24, uneven_batches=0.6, shapes=False)
    report = simulated(job)
    assert found(report) == [("uneven_batches", [], "forward")]
    even = replace(job, uneven_batches=0)
    assert report["step_ms"] / report["ideal_step_ms"] == pytest.approx(
        job.duration_ms() / even.duration_ms(), rel=0.07
    )


def test_uneven_sequences_are_found_in_as_few_steps_as_get_a_verdict(simulated):
    job = replace(MEGATRON, ranks=16, steps=7, uneven_batches=0.3, shapes=False)
    assert found(simulated(job)) == [("uneven_batches", [], "forward")]


def test_ranks_that_take_turns_in_both_directions_have_uneven_batches(simulated):
    delays = [Delay(phase, ms, lambda step: [step % 4]) for phase, ms in (("forward", 20), ("backward", 40))]
    report = simulated(Job(ranks=4, shapes=False, delays=delays))
    assert (found(report), costs(report)) == ([("uneven_batches", [], "forward")], [about(45)])


def test_uneven_batches_do_not_hide_a_rank_that_is_slow_in_one_phase_now_and_then(simulated):
    job = Job(ranks=16, steps=50, uneven_batches=0.3, delays=[Delay("forward", 150, [5], range(4, 50, 10))])
    assert sorted(found(simulated(job))) == [("straggler", [5], "forward"), ("uneven_batches", [], "forward")]


def test_one_rank_that_is_slow_in_both_directions_now_and_then_is_one_straggler(simulated):
    delays = [Delay(phase, ms, [1], range(4, 40, 5)) for phase, ms in (("forward", 60), ("backward", 110))]
    report = simulated(Job(ranks=4, steps=40, delays=delays))
    assert (found(report), costs(report)) == ([("straggler", [1], "backward")], [about(34)])


def test_delay_after_the_update_overlaps_the_next_steps_data(simulated):
    report = simulated(Job(delays=[Delay("data", 30, [0]), Delay("optimizer", 60, [1])]))
    assert sum(costs(report)) == about(60)


def test_long_run_is_priced_from_a_part_of_its_steps(simulated, monkeypatch):
    monkeypatch.setattr("otel_torch._report.analysis.costs._MOST_SPANS", 300)
    delays = [
        Delay("data", 30, [1]),
        Delay("forward", 200, [1], range(5, 200, 10)),
        Delay("other", 9000, [0], [77]),
    ]
    assert costs(simulated(Job(steps=200, delays=delays))) == [about(45), about(30), about(20)]


def two_ranks(lay_out, steps=12, length=100):
    """`lay_out(add, rank, step)` adds one rank's spans, with times from the step's start."""
    trace = Trace(ranks=2)
    for step in range(steps):
        for rank in (0, 1):

            def add(kind, name, start, end, values=(), at=step * length, place={"rank": rank, "step": step}):  # noqa: B006
                trace.add(kind, name, at + start, at + end, values, **place)

            add("rank", "rank", 0, length)
            lay_out(add, rank, step)
    return trace


@pytest.mark.parametrize("steps", [[5], range(12)], ids=["once", "in every step"])
def test_send_between_two_ranks_is_no_pipeline_and_hides_no_straggler(report, tmp_path, steps):
    def lay_out(add, rank, step):
        add("phase", "forward", 0, 20 + 30 * rank)
        add("phase", "backward", 20 + 30 * rank, 90)
        add("collective", "all_reduce", 55 + 30 * rank, 90, collective(step))
        if step in steps:
            add("collective", ("send", "recv")[rank], 91, 92, collective(step, peer=1 - rank))

    result = report(two_ranks(lay_out).write(tmp_path))
    assert (found(result), costs(result)) == ([("straggler", [1], "forward")], [about(30)])


def test_communication_beside_compute_costs_only_what_it_delays(report, tmp_path):
    def lay_out(add, rank, step):
        compute, side = {"torch.device.stream": 7}, {"torch.device.stream": 20}
        add("phase", "forward", 0, 40, compute)
        add("phase", "backward", 40, 100, compute)
        add("collective", "all_gather", 5 + 20 * rank, 70, collective(2 * step) | side)
        add("collective", "all_reduce", 94, 100, collective(2 * step + 1) | side)

    result = report(two_ranks(lay_out).write(tmp_path))
    assert result["findings"] == []
    for row in result["by_rank"]:
        assert (row["waiting_ms"], row["communication_ms"], row["hidden_communication_ms"]) == (0, 6, 45)


def test_wait_that_no_span_recorded_is_not_blamed(report, tmp_path):
    """Rank 1 idles between two collectives until rank 0, whose backward is slow, has caught up."""

    def lay_out(add, rank, step):
        add("phase", "forward", 0, 10)
        add("phase", "backward", 10, (88, 40)[rank])
        add("collective", "broadcast", (88, 40)[rank], (90, 42)[rank], collective(step, group=f"own {rank}"))
        add("collective", "all_reduce", (90, 85)[rank], 100, collective(step))

    result = report(two_ranks(lay_out).write(tmp_path))
    assert (found(result), costs(result)) == ([("straggler", [0], "backward")], [about(48)])


def test_buffered_sends_that_cross_are_replayed(report, tmp_path):
    def lay_out(add, rank, step):
        add("phase", "forward", 0, 50)
        add("collective", "send", 50, 50.2, collective(step, peer=1 - rank))
        add("collective", "recv", 50.3, 50.5, collective(step, peer=1 - rank))
        add("phase", "backward", 50.5, 60 + 30 * rank)
        add("collective", "barrier", 60 + 30 * rank, 100, collective(step))

    result = report(two_ranks(lay_out).write(tmp_path))
    assert (found(result), costs(result)) == ([("straggler", [1], "backward")], [about(30)])
