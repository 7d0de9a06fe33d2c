"""The status file tells how a process ended, both where it is mapped and where it is a copy."""

import textwrap

import pytest

import otel_torch

START = """
import os, pathlib, shutil, sys, otel_torch
from otel_torch._monitors import status_page
from tests.support.processes import wait_until
from tests.support.training import Learner

if sys.argv[1] == "network":
    status_page._SAFE_TO_MAP.clear()

def status_files():
    return list(pathlib.Path("traces").rglob("*.status"))

otel_torch.configure(directory="traces", print_summary=False)
otel_torch.instrument()
learner = Learner()
learner.train(3)
assert otel_torch.flush(60) and wait_until(status_files)
"""


@pytest.fixture(params=["local", "network"])
def report_after(request, jobs):
    def report_after(last_lines, code=0):
        jobs.run(START + textwrap.dedent(last_lines), request.param, expect=code)
        return otel_torch.load(jobs.directory / "traces").report

    return report_after


def test_job_that_leaves_by_os_exit_has_finished(report_after):
    assert report_after("os._exit(0)")["state"] == "finished"


def test_job_that_clears_its_output_folder_and_then_fails_is_told_so(report_after):
    last_lines = """
        shutil.rmtree("traces")
        learner.train(3)
        assert otel_torch.flush(60) and wait_until(status_files, 60)
        learner.train(3)
        os._exit(3)
    """
    report = report_after(last_lines, code=3)
    assert report["state"] == "failed"
    assert "exited with code 3" in report["verdict"]
