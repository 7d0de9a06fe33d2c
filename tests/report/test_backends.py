"""Reports from a backend must equal those from the same spans in files."""

import base64
import json
import time
import urllib.request

import pytest

from tests.report.checks import about, found, note
from tests.report.jaeger import Cassandra, Memory
from tests.report.otlp import EPOCH, attributes, document, otlp_span, write_lines
from tests.report.synthetic import Delay, Job
from tests.report.tempo import Tempo
from tests.support.processes import ROOT, free_port


def ago(seconds):
    return int(time.time() - EPOCH / 1e9 - seconds)


def test_tempo_gives_every_trace_of_the_newest_run(report, tmp_path):
    """More traces than one search returns, some seconds holding hundreds of them."""
    job = Job(steps=520, step_ms=2, start_s=ago(600), run_id='say "hi"', delays=[Delay("data", 5, [1])])
    documents = job.all_documents()
    older = Job(run_id="older", steps=12, start_s=ago(20 * 86400))
    with Tempo(documents + older.all_documents()) as tempo:
        result = report(tempo.url)
        assert result == report(write_lines(tmp_path / "same.jsonl", documents))
        assert (result["steps"], found(result)) == (520, [("straggler", [1], "data")])
        assert report(tempo.url, "--run", "older", "--since", "30d")["steps"] == 12


def test_tempo_with_more_traces_in_one_second_than_an_answer_holds(report):
    start, values = int(time.time() - 60) * 10**9, {"torch.kind": "user", "torch.rank": 0}
    spans = [otlp_span(number, 1, 0, "request", start, start + 1000, values) for number in range(1, 511)]
    with Tempo([document({"torch.run.id": "server"}, spans)]) as tempo:
        assert report(tempo.url.removeprefix("http://"))["outside_steps"][0]["calls"] == 510


@pytest.mark.parametrize("sent_ago_s", [None, 60, 3600], ids=["live", "a minute ago", "an hour ago"])
def test_tempo_gives_yesterdays_run_whenever_it_was_sent_and_each_trace_once(report, sent_ago_s):
    job = Job(ranks=1, steps=510, step_ms=500, start_s=ago(86400))
    with Tempo(job.all_documents(), sent_ago_s=sent_ago_s) as tempo:
        assert report(tempo.url)["steps"] == 510
        assert set(tempo.fetches.values()) == {1}


def test_tempo_gives_a_run_that_ended_moments_ago(report):
    new, older = Job(start_s=ago(14), run_id="new"), Job(start_s=ago(3000), run_id="older")
    with Tempo(new.all_documents() + older.all_documents()) as tempo:
        result = report(tempo.url)
        assert (result["run_id"], result["steps"], result["notes"]) == ("new", 30, [])


def test_tempo_with_a_low_limit_is_searched_in_parts(report):
    with Tempo(Job(ranks=1, steps=510, start_s=ago(600)).all_documents()) as tempo:
        tempo.most_results = 500
        result = report(tempo.url)
        assert result["steps"] == 510
        assert note(result, "max_result_limit")


def test_shipped_tempo_shows_new_and_late_spans_to_any_search():
    config = (ROOT / "deploy" / "tempo" / "config.yaml").read_text()
    assert "query_end_cutoff: 0s" in config
    assert config.count("ingestion_time_range_slack: 168h") == 2


@pytest.mark.parametrize("store", [Cassandra, Memory])
def test_jaegers_stores_give_every_trace_and_few_twice(report, tmp_path, store):
    job = Job(ranks=2, ranks_per_trace=1, steps=300, start_s=ago(900), delays=[Delay("data", 30, [1])])
    documents = job.all_documents()
    with store(documents) as jaeger:
        assert report(jaeger.url) == report(write_lines(tmp_path / "same.jsonl", documents))
        assert jaeger.fetches.total() < 1.1 * len(jaeger.traces)


def test_partial_trace_is_noted(report):
    with Tempo(Job(start_s=ago(600)).all_documents()) as tempo:
        tempo.partial.add(next(iter(tempo.traces)))
        assert "1 trace" in note(report(tempo.url), "cut short")


def test_credentials_are_sent_and_never_shown(command, report, tmp_path):
    documents = Job(start_s=ago(600), delays=[Delay("data", 30, [1])]).all_documents()
    with Tempo(documents, token="team") as tempo:
        assert "HTTP 401 Unauthorized: no org id; pass credentials" in command(tempo.url).stderr
        assert report(tempo.url, "--headers", "X-Scope-OrgID=team")["steps"] == 30
    with Tempo(documents, token=f"Basic {base64.b64encode(b'me:s3cret').decode()}") as tempo:
        for password, code in (("s3cret", 0), ("s3cretly", 1)):
            outcome = command(tempo.url.replace("//", f"//me:{password}@"))
            assert outcome.code == code
            assert tempo.url in outcome.stdout + outcome.stderr
            assert "s3cret" not in outcome.stdout + outcome.stderr


def test_wrong_urls_are_explained(command):
    assert "Connection refused" in command(f"http://127.0.0.1:{free_port()}").stderr
    assert "not a valid URL" in command("http://127.0.0.1:port").stderr
    with Tempo([]) as tempo:
        assert "neither Jaeger's query API" in command(f"{tempo.url}/elsewhere").stderr
        assert "no spans from otel-torch in the last 7 days; see --since" in command(tempo.url).stderr


def send(jaeger, documents):
    for part in documents:
        content, kind = json.dumps(part).encode(), {"Content-Type": "application/json"}
        urllib.request.urlopen(
            urllib.request.Request(f"{jaeger.http_endpoint}/v1/traces", content, kind)
        ).close()


@pytest.mark.backend
@pytest.mark.parametrize("service_per_rank", [False, True])
def test_jaeger_gives_every_trace_of_the_newest_run(report, jaeger, tmp_path, service_per_rank):
    job = Job(ranks=4, ranks_per_trace=2, steps=150, start_s=ago(900), hang=(3, 140, "data"), run_id="new")
    job.delays, job.pauses = [Delay("backward", 30, [2])], [Delay("eval", 900, [1], [50, 100])]
    documents = []
    for rank, spans in job.spans().items():
        for part in job.documents(rank, spans):
            name = f"train-{rank}" if service_per_rank else "train"
            part["resourceSpans"][0]["resource"]["attributes"][:1] = attributes({"service.name": name})
            documents.append(part)
    now = time.time_ns()
    shop = document(
        {"service.name": "shop"}, [otlp_span(n, 1, 0, "GET /", now + n, now + n, {}) for n in (1, 2)]
    )
    send(jaeger, [*documents, shop, *Job(run_id="old", steps=12, start_s=ago(7200)).all_documents()])

    result = report(jaeger.query_url)
    expected = report(write_lines(tmp_path / "same.jsonl", documents))
    assert found(result) == [("hang", [3], "data"), ("straggler", [2], "backward"), ("pause", [1], "eval")]
    assert {**result, "notes": []} == {**expected, "notes": []}
    assert report(jaeger.query_url, "--run", "old")["steps"] == 12


@pytest.mark.backend
def test_file_downloaded_from_jaeger(command, report, jaeger, tmp_path):
    send(
        jaeger,
        Job(start_s=ago(600), hang=(0, 25, "forward"), delays=[Delay("data", 30, [1])]).all_documents(),
    )
    (tmp_path / "download.json").write_text(
        json.dumps({"data": jaeger.search("train"), "errors": None}, indent=4)
    )
    result = report(tmp_path / "download.json")
    assert found(result) == [("hang", [0], "forward"), ("straggler", [1], "data")]
    assert (result["steps"], result["findings"][1]["cost_ms_per_step"]) == (25, about(30))
    link = f"{jaeger.query_url}/trace/{result['findings'][0]['trace_ids'][0]}"
    assert link in command(jaeger.query_url).stdout
