"""Hardware findings, from readings laid on simulated jobs."""

import pytest

from tests.report.synthetic import Delay, Job

HEALTHY = {
    "gpu.uuid": "GPU-1",
    "gpu.clock_mhz": 1900,
    "gpu.max_clock_mhz": 1980,
    "gpu.throttle_reasons": "",
    "gpu.temperature_c": 60,
    "gpu.uncorrected_errors": 3,
    "cpu.busy_share": 0.2,
    "cpu.wait_share": 0.02,
}
HOT = {"gpu.clock_mhz": 900, "gpu.throttle_reasons": "thermal", "gpu.temperature_c": 91}


@pytest.fixture
def hardware(simulated):
    """The hardware findings, when these ranks have these readings from step `since`."""

    def run(readings, slow_in=None, ranks=(1,), since=0, ms=60):
        def values(rank, step):
            own = HEALTHY | (readings if rank in ranks and step >= since else {})
            return {f"torch.{name}": value for name, value in own.items()}

        delays = [Delay(slow_in, ms, list(ranks), range(since, 60))] if slow_in else []
        result = simulated(Job(ranks=4, steps=60, delays=delays, values=values))
        return [finding for finding in result["findings"] if finding["kind"] == "hardware"]

    return run


@pytest.mark.parametrize("since", [0, 30])
def test_a_throttled_gpu_explains_its_ranks_delay(hardware, since):
    (finding,) = hardware(HOT, "backward", since=since)
    assert (finding["ranks"], finding["details"]["explains"]["phase"]) == ([1], "backward")
    assert "throttled (thermal): 900 MHz against 1900 MHz, at 91 °C" in finding["message"]
    assert finding["cost_ms_per_step"] is None


def test_a_lack_of_cpu_explains_its_ranks_delay(hardware):
    (finding,) = hardware({"cpu.wait_share": 0.4}, "data")
    assert finding["message"].startswith("Rank 1 is short of CPU: training waits for a core 40% of the time")
    assert finding["details"]["explains"]["kind"] == "straggler"


@pytest.mark.parametrize(
    ("readings", "words"),
    [
        (HOT, "are throttled"),
        ({"cpu.wait_share": 0.4, "cpu.throttled_share": 0.8, "cpu.cores": 2}, "quota of 2"),
    ],
)
def test_a_fault_of_all_ranks_needs_no_straggler(hardware, readings, words):
    (finding,) = hardware(readings, ranks=range(4))
    assert finding["ranks"] == [0, 1, 2, 3]
    assert words in finding["message"]


def test_a_lack_of_cpu_is_told_of_a_rank_that_trails_too_little_to_be_a_straggler(hardware):
    (finding,) = hardware({"cpu.wait_share": 0.15}, "forward", ms=5)
    assert (finding["ranks"], "explains" in finding["details"]) == ([1], False)


def test_only_errors_during_the_run_count(hardware):
    (finding,) = hardware({"gpu.uncorrected_errors": 5}, since=20)
    assert finding["message"].startswith("The GPU of rank 1 reported 2 uncorrected memory errors")


ALL = range(4)
CONTROLS = {
    "healthy": ({}, "backward"),
    "idle": ({"gpu.clock_mhz": 600}, "forward"),
    "at the power cap": ({"gpu.clock_mhz": 1500, "gpu.throttle_reasons": "power_cap"}, None, ALL),
    "too small": ({"gpu.clock_mhz": 1750, "gpu.throttle_reasons": "power_cap"}, "forward"),
    "another phase": ({"gpu.clock_mhz": 900, "gpu.throttle_reasons": "power_cap"}, "data"),
    "a busy machine": ({"cpu.wait_share": 0.5}, None, ALL),
    "more work": ({"cpu.wait_share": 0.4, "cpu.busy_share": 0.5}, "data"),
    "no slower": ({"cpu.wait_share": 0.4},),
    "damaged": ({"gpu.clock_mhz": "fast", "cpu.wait_share": "nan"}, "forward"),
}


@pytest.mark.parametrize("control", CONTROLS)
def test_readings_that_explain_nothing_are_not_told(hardware, control):
    assert hardware(*CONTROLS[control]) == []
