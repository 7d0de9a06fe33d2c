import json
from dataclasses import dataclass

import pytest

from otel_torch._cli.main import main


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str


@pytest.fixture
def command(capsys):
    """Runs `otel-torch report` in this process."""

    def run(*arguments):
        try:
            code = main(["report", *map(str, arguments)])
        except SystemExit as refusal:
            code = refusal.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def report(command):
    """The JSON report on a source, which must be read without a complaint."""

    def run(*arguments):
        outcome = command(*arguments, "--json")
        assert (outcome.code, outcome.stderr) == (0, "") or "so far" in outcome.stderr, outcome.stderr
        return json.loads(outcome.stdout)

    return run


@pytest.fixture
def simulated(report, tmp_path):
    """The JSON report on simulated jobs."""

    def run(*jobs, flags=()):
        for job in jobs:
            job.write(tmp_path)
        return report(tmp_path, *flags)

    return run
