import sys

import pytest

from tests.backends import programs
from tests.support.processes import ROOT

pytestmark = pytest.mark.backend


def test_a_job_split_over_several_traces_is_read_back_whole_and_its_straggler_found(jobs):
    programs.required(programs.JAEGER)
    programs.required(programs.COLLECTOR)

    benchmark = jobs.command(sys.executable, ROOT / "benchmarks" / "scale.py", "--quick")

    assert "in 36 traces" in benchmark.stdout  # 12 steps of 72 ranks
    assert "Rank 48 is slow in forward" in benchmark.stdout
