"""NVML's readings, from a stand-in for the library under the real binding."""

import pytest

from tests import simcuda
from tests.gpu.test_readings import LEAK, findings, readings
from tests.simcuda import nvml
from tests.support.device_jobs import DeviceJobs

pytestmark = pytest.mark.simulator


def test_the_device_is_matched_by_uuid_and_its_throttling_is_told(jobs):
    job = DeviceJobs(jobs, {**simcuda.preload(), "SIMNVML_HOT": 1})(LEAK, 1, nvml.library(jobs.directory))
    assert {name: value for name, value in readings(job).items() if name.startswith("torch.gpu.")} == {
        "torch.gpu.uuid": "GPU-00000000-0000-0000-0000-000000000002",
        "torch.gpu.clock_mhz": 600,
        "torch.gpu.max_clock_mhz": 1980,
        "torch.gpu.throttle_reasons": "thermal,hardware_thermal",
        "torch.gpu.temperature_c": 92,
        "torch.gpu.power_w": 350,
        "torch.gpu.corrected_errors": 7,
        "torch.gpu.uncorrected_errors": 0,
    }
    assert "600 MHz against 1980 MHz, at 92 °C" in findings(jobs)["hardware"]["message"]


def test_without_nvml_nothing_is_said(jobs):
    job = DeviceJobs(jobs, simcuda.preload())(LEAK, 0)
    assert "torch.memory.allocated_bytes" in readings(job)
    assert not any(name.startswith("torch.gpu.") for name in readings(job))
    assert "NVML" not in job.stderr
    assert "otel" not in job.stderr
