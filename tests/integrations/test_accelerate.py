import importlib
from pathlib import Path

import pytest

import otel_torch
from tests.integrations.support import needs, outline, torchrun
from tests.support.traces import read_directory

pytestmark = needs("accelerate")

# Its loaders read one batch ahead, so an epoch's last batch runs after the loader has ended.
VALIDATION = "eval: d d F F"
ACCUMULATED = [
    *("0: d d F B d F B O", "1: d F B d F B O", "2: F B O", VALIDATION),
    *("3: d d F B d F B O", "4: d F B d F B O", "5: F B O", VALIDATION),
]


@pytest.fixture
def job():
    return importlib.import_module("tests.integrations.accelerate_job")


def test_accumulation(job, instrumented):
    job.train(batches=5, accumulate=2)
    assert outline(instrumented()) == ACCUMULATED


def test_a_resumed_run_counts_on(job, tmp_path, exported):
    job.train(batches=3, accumulate=1, save=tmp_path / "saved")
    otel_torch.instrument()
    job.train(batches=2, accumulate=1, epochs=1, load=tmp_path / "saved")
    assert outline(exported()) == ["6: d d F B O", "7: F B O", VALIDATION]


def test_two_ranks_under_run(jobs):
    torchrun(jobs, Path(__file__).with_name("accelerate_job.py"))
    spans = read_directory(jobs.directory / "traces")
    assert outline(spans, 0) == outline(spans, 1) == ACCUMULATED
    assert {len(root.children) for root in (*spans.of_kind("step"), *spans.of_kind("eval"))} == {2}
