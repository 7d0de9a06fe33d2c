import pytest
from torch.distributed import rpc

from tests.hooks.rpc.workers import run_job
from tests.support.processes import Jobs

collect_ignore_glob = [] if rpc.is_available() else ["test_*.py"]


@pytest.fixture(scope="module")
def shared_job(tmp_path_factory):
    """Runs a job whose spans several tests look at, since starting workers is what takes the time."""

    def run(*arguments, **named):
        jobs = Jobs(tmp_path_factory.mktemp("job"))
        try:
            return run_job(jobs, *arguments, **named)
        finally:
            jobs.close()

    return run
