"""Watching a job through Jaeger or Tempo."""

from dataclasses import replace

import pytest

from otel_torch._report.readers.errors import SourceError
from tests.report.jaeger import Cassandra
from tests.report.live.playback import Watching
from tests.report.synthetic import Delay, Job
from tests.report.tempo import Tempo
from tests.report.test_backends import ago, send


def in_two_parts():
    """A job of an hour ago, whose rank 1 becomes slow and whose rank 2 then hangs; cut before either."""
    job = Job(3, 90, step_ms=1000, start_s=ago(3600), delays=[Delay("data", 500, [1], range(60, 90))])
    job = replace(job, hang=(2, 80, "forward"))
    early, late = replace(job, steps=55).spans(), job.spans()
    return (
        [part for rank, spans in early.items() for part in job.documents(rank, spans)],
        [part for rank, spans in late.items() for part in job.documents(rank, spans[len(early[rank]) :])],
    )


def assert_both_are_found(watching):
    watching.look(4)
    watching.look(4)
    assert watching.events == [("found", "slowdown", [1]), ("found", "hang", [2])]
    assert (watching.watcher.report.state, len(watching.watcher.report.run.steps)) == ("stuck", 80)


@pytest.mark.parametrize("store", [Tempo, Cassandra])
def test_only_the_latest_traces_are_fetched_again(store):
    early, late = in_two_parts()
    with store(early) as backend:
        watching = Watching(backend.url)
        watching.look()
        old = list(backend.times)
        backend.add(late)
        backend.fetches.clear()
        assert_both_are_found(watching)
    assert len([trace for trace in old if trace in backend.fetches]) <= 13


@pytest.mark.backend
def test_jaeger_that_starts_late_and_goes_away_for_a_while(jaeger):
    early, late = in_two_parts()
    watching = Watching(jaeger.query_url)
    watching.look()
    send(jaeger, early)
    watching.look()
    jaeger.stop()
    with pytest.raises(SourceError, match="no answer"):
        watching.look()
    send(jaeger.start(), late)
    assert_both_are_found(watching)
