"""Steps that change over time."""

import pytest

from tests.report.checks import about, found
from tests.report.synthetic import Delay, Job


@pytest.mark.parametrize("since", [15, 85])
@pytest.mark.parametrize(("ranks", "blamed"), [([0, 1, 2], []), ([1], [1])])
def test_sudden_slowdown_costs_against_the_steps_before_it(simulated, since, ranks, blamed):
    report = simulated(Job(ranks=3, steps=100, delays=[Delay("forward", 90, ranks, range(since, 100))]))
    assert found(report) == [("slowdown", blamed, "forward")]
    (finding,) = report["findings"]
    assert (finding["details"]["shape"], finding["details"]["since_step"]) == ("sudden", since)
    assert (finding["steps"], finding["cost_ms_per_step"]) == (
        [*range(since, 100)],
        about(0.9 * (100 - since)),
    )
    assert report["ideal_step_ms"] == about(103)


@pytest.mark.parametrize("since", [0, 50])
def test_gradual_slowdown(simulated, since):
    growth = Delay("backward", lambda step: 4 * max(0, step - since), [0, 1])
    report = simulated(Job(steps=100, delays=[growth]))
    assert found(report) == [("slowdown", [], "backward")]
    (finding,) = report["findings"]
    assert (finding["details"]["shape"], finding["details"]["since_step"]) == (
        "gradual",
        pytest.approx(since, abs=4),
    )
    assert finding["cost_ms_per_step"] == about(sum(map(growth.ms_in, range(100))) / 100)


def test_noise_in_another_phase_does_not_move_a_trends_onset(simulated):
    busy = Delay("backward", 40, [0], [*range(17), *range(29, 39), *range(55, 60)])
    report = simulated(Job(ranks=1, steps=60, delays=[Delay("other", lambda step: 4 * step, [0]), busy]))
    (finding,) = [each for each in report["findings"] if each["kind"] == "slowdown"]
    assert (finding["phase"], finding["details"]["since_step"]) == ("other", 2)
    assert finding["cost_ms_per_step"] == about(118)


def test_rank_that_grows_slower_from_its_first_step_is_one_finding(simulated):
    report = simulated(Job(steps=40, delays=[Delay("optimizer", lambda step: 4 * step, [1])]))
    assert found(report) == [("slowdown", [1], "optimizer")]
    assert report["findings"][0]["cost_ms_per_step"] == about(78)


def test_slow_stretch_that_ends_is_no_slowdown(simulated):
    report = simulated(Job(steps=100, delays=[Delay("data", 90, [0, 1], range(60, 80))]))
    assert found(report) == [("slow_steps", [], "data")]


@pytest.mark.parametrize("totals", [False, True])
def test_slowdown_is_seen_through_sampling(simulated, totals):
    report = simulated(
        Job(steps=200, sample_every=8, totals=totals, delays=[Delay("forward", 200, [1], range(120, 200))])
    )
    assert found(report) == [("slowdown", [1], "forward")]
    assert report["findings"][0]["cost_ms_per_step"] == about(80)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("steps", [range(5, 60, 10), None], ids=["recurring", "steady"])
def test_other_delays_do_not_hide_a_single_long_one(simulated, steps, rank):
    report = simulated(
        Job(steps=60, delays=[Delay("data", 600, [1], steps), Delay("data", 60_000, [rank], [32])])
    )
    assert found(report) == [("slow_steps", [rank], "data"), ("straggler", [1], "data")]
    assert (report["findings"][0]["steps"], report["findings"][0]["cost_ms_per_step"]) == ([32], about(1000))
    assert report["findings"][1]["cost_ms_per_step"] == about(60 if steps else 600)
