"""Every test here runs twice: on a real GPU under `-m gpu`, and on the simulator, so that it does not rot."""

from pathlib import Path

import pytest

from tests import simcuda
from tests.support.device_jobs import DeviceJobs


@pytest.fixture(
    params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("simulator", "gpu")]
)
def on_device(request, jobs):
    if request.param == "simulator":
        return DeviceJobs(jobs, simcuda.preload())
    # The second is WSL's.
    if not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
        pytest.skip("no NVIDIA GPU")
    return DeviceJobs(jobs, {})
