from pathlib import Path

import pytest

from tests import simcuda
from tests.support.traces import read_directory


def _runner(jobs, env):
    def run(script, *arguments, **options):
        """Run a script that is set to trace into files. The process comes back with its `spans`."""
        directory = jobs.directory / "traces"
        settings = {"OTEL_TORCH_DIRECTORY": directory, "OTEL_TORCH_PRINT_SUMMARY": "false"}
        # Pauses come when they will, and would turn up in the trees.
        settings["OTEL_TORCH_SKIP"] = "gc,loader_start"
        job = jobs.run(script, *arguments, env={**env, **settings}, **options)
        job.spans = read_directory(directory)
        return job

    return run


@pytest.fixture
def on_simulator(jobs):
    return _runner(jobs, simcuda.preload())


@pytest.fixture(
    params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("simulator", "gpu")]
)
def on_device(request, jobs):
    """For scripts that use none of the simulator's controls, and so run on a real GPU as well."""
    if request.param == "simulator":
        return _runner(jobs, simcuda.preload())
    # The second is WSL's.
    if not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
        pytest.skip("no NVIDIA GPU")
    return _runner(jobs, {})
