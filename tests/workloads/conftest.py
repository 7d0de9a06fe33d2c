import pytest

from tests.support.processes import Jobs

QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "DS_ACCELERATOR": "cpu",
}


@pytest.fixture(autouse=True, scope="module")
def no_telemetry():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def shared_jobs(tmp_path_factory, no_telemetry):
    """For a job that several tests look at. Importing these packages takes longer than training does."""
    jobs = Jobs(tmp_path_factory.mktemp("job"))
    yield jobs
    jobs.close()
