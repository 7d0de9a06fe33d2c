import pytest

from tests.support.processes import ROOT

EXAMPLES = ROOT / "examples"
# Only the jobs that the tests start import the packages.
MARKS = [pytest.mark.workloads, pytest.mark.timeout(900)]


def names_in(span):
    return [child.name for child in span.children if child.name != "gc"]
