"""Each setting that slows a job, and its control."""

from pathlib import Path

import pytest

from tests import simcuda
from tests.report.synthetic import Job
from tests.support.processes import Jobs

SCRIPT = Path(__file__).with_name("settings_job.py")
# Words of the message, and of the advice.
TOLD = {
    "anomaly_mode": ("anomaly mode is on", "set_detect_anomaly(False)"),
    "persistent_workers": ("for new loader workers, once every 6 steps", "persistent_workers=True"),
    "num_workers": ("The loader has no workers", "num_workers above 0"),
    "recompiling": ("in 4 steps", "dynamic=True"),
    "no_sync": ("reduced 4 times for each update", "no_sync()"),
}


def settings_in(report):
    return {each["details"]["setting"]: each for each in report["findings"] if each["kind"] == "setting"}


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("settings"))
    try:
        jobs.ranks(1, SCRIPT, *(name for name in TOLD if name != "no_sync"))
        jobs.ranks(2, SCRIPT, "no_sync")
    finally:
        jobs.close()
    return jobs.directory / "traces"


@pytest.mark.parametrize("name", TOLD)
def test_a_setting_is_told_with_its_cost_and_advice(report, traces, name):
    finding = settings_in(report(traces, "--run", name))[name]
    assert TOLD[name][0] in finding["message"]
    assert TOLD[name][1] in finding["advice"]
    assert finding["details"].get("explains", finding)["cost_ms_per_step"] > 0


@pytest.mark.parametrize("name", TOLD)
def test_its_control_is_silent(report, traces, name):
    assert name not in settings_in(report(traces, "--run", f"{name}-control"))


@pytest.mark.parametrize(
    ("threads", "wait_share", "is_told"), [(8, 0.4, True), (2, 0.4, False), (8, 0.02, False), (1, 0.4, False)]
)
def test_threads_matter_when_they_outnumber_the_cores_and_wait(simulated, threads, wait_share, is_told):
    readings = {"torch.cpu.threads": threads, "torch.cpu.cores": 8, "torch.cpu.wait_share": wait_share}
    told = settings_in(simulated(Job(ranks=4, values=lambda *_: readings)))
    assert [each["message"][:32] for each in told.values()] == ["torch runs 32 threads on 8 cores"] * is_told


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("blocking", "device", "is_told"), [(1, "cuda", True), (0, "cuda", False), (1, "cpu", False)]
)
def test_launch_blocking_matters_on_a_device(report, jobs, blocking, device, is_told):
    script = f"""
        import time, torch, otel_torch

        otel_torch.configure(directory="traces")
        otel_torch.instrument()
        weight = torch.nn.Parameter(torch.ones(4, device="{device}"))
        optimizer = torch.optim.SGD([weight])
        for _ in range(10):
            weight.sum().backward()
            time.sleep(0.05)
            optimizer.step()
    """
    jobs.run(script, env={**simcuda.preload(), "CUDA_LAUNCH_BLOCKING": blocking})
    assert ("CUDA_LAUNCH_BLOCKING" in settings_in(report(jobs.directory / "traces"))) == is_told
