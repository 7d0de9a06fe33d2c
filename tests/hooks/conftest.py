import pytest

from tests.support.traces import read_directory


@pytest.fixture
def traced_job(jobs):
    """Runs a script that traces into files, alone or as ranks. Gives its processes and its spans."""

    def run(script, *arguments, ranks=None, env=None, **options):
        directory = jobs.directory / "traces"
        env = {"OTEL_TORCH_DIRECTORY": directory, "OTEL_TORCH_PRINT_SUMMARY": "false", **(env or {})}
        if ranks is None:
            done = jobs.run(script, *arguments, env=env, **options)
        else:
            done = jobs.ranks(ranks, script, *arguments, env=env, **options)
        return done, read_directory(directory)

    return run
