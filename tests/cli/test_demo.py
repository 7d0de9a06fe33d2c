from pathlib import Path

import pytest

import otel_torch
from tests.support.traces import read_directory


def line_of(code):
    return Path(code["file"]).read_text().splitlines()[code["line"] - 1].strip()


def test_demo_finds_its_slow_rank(jobs):
    process = jobs.command("otel-torch", "demo", "--steps", 20)
    spans = read_directory(jobs.directory / "traces")
    assert [len(step.children) for step in spans.of_kind("step")] == [2] * 20
    losses = [float(line.split()[-1]) for line in process.stdout.splitlines() if line.startswith("step ")][:3]
    assert losses[-1] < losses[0]
    assert "rank 1" in process.stdout.lower()
    (page,) = (jobs.directory / "traces").glob("*.html")
    assert str(page) in process.stdout + process.stderr


@pytest.mark.parametrize(
    ("fault", "kind", "line"),
    [
        ("hang", "hang", "threading.Event().wait()"),
        ("crash", "crash", 'raise ValueError(f"sample {index} is corrupt")'),
    ],
)
def test_a_fault_that_ends_the_job_is_traced_to_its_line(jobs, fault, kind, line):
    process = jobs.command("otel-torch", "demo", "--fault", fault, "--steps", 10)
    report = otel_torch.load(jobs.directory / "traces").report
    finding = report["findings"][0]
    assert (report["state"], finding["kind"], finding["ranks"]) == ("failed", kind, [1])
    assert line_of(finding["code"][0]) == line
    assert report["verdict"] in process.stdout


def test_the_leak_is_found(jobs):
    process = jobs.command("otel-torch", "demo", "--fault", "leak")
    assert "Host memory grows steadily on rank 1." in process.stdout


def test_a_directory_that_cannot_be_written_is_named(jobs):
    (jobs.directory / "file").touch()
    process = jobs.command("otel-torch", "demo", "--directory", "file/traces", expect=1)
    assert "Not a directory. Give another --directory." in process.stderr
