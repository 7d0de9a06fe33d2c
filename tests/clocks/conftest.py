import pytest

from tests import simcuda
from tests.support.device_jobs import DeviceJobs


@pytest.fixture
def on_simulator(jobs):
    return DeviceJobs(jobs, simcuda.preload())
