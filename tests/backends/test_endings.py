"""Jobs that die, traced into a real Jaeger and into files at once."""

import json

import pytest

import otel_torch
from tests.monitors.endings import Ending, verdict_of

pytestmark = pytest.mark.backend

ENDINGS = [
    Ending("kill", ranks=2),
    Ending("segv", peers_busy_s=60),
    Ending("raise"),
    Ending("exit", "torchrun"),
    Ending("uneven", "torchrun"),
    Ending("timeout"),
]


def traced_to_both(ending, jobs, jaeger, **options):
    files = jobs.directory / "traces"
    settings = {"directory": files, "endpoint": jaeger.http_endpoint, "service_name": "train"}
    ending.start(jobs, **settings, **options).wait(expect=None)
    return (otel_torch.load(source).report for source in (files, jaeger.query_url))


@pytest.mark.parametrize("ending", ENDINGS, ids=str)
def test_verdict_is_the_same_as_from_files_and_a_search_finds_the_failed_step(jobs, jaeger, ending):
    # The first starts every process afresh, as a user's command does.
    from_files, from_jaeger = traced_to_both(ending, jobs, jaeger, forked=ending is not ENDINGS[0])

    assert verdict_of(from_jaeger) == verdict_of(from_files) == ending.truth
    assert from_jaeger["verdict"] == from_files["verdict"]
    traces = jaeger.search("train", tags=json.dumps({"error": "true"}))
    tags = [tag for trace in traces for span in trace["spans"] for tag in span["tags"]]
    assert ending.step in {tag["value"] for tag in tags if tag["key"] == "torch.step"}


@pytest.mark.parametrize("ending", [Ending("upload", "torchrun"), Ending("kill", resumes_at=4)], ids=str)
def test_job_that_finishes_does_so_in_jaeger_too(jobs, jaeger, ending):
    from_files, from_jaeger = traced_to_both(ending, jobs, jaeger)

    assert from_files["state"] == "finished"
    assert verdict_of(from_jaeger) == verdict_of(from_files)
