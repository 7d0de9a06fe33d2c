import json
import math
import os
import shlex

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_torch._cli.main import main
from otel_torch._common.spans import Link
from otel_torch._export.spool_format import HEADER, packed_record
from tests.export.batches import change, counts, step, steps, within
from tests.support.otlp_server import HANG, Answer, OtlpServer, as_otlp_json
from tests.support.processes import wait_until
from tests.support.traces import from_otlp_json, read_directory


@pytest.fixture
def send(monkeypatch, capsys):
    def run(*words):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", dict(os.environ))  # flags become variables
            code = main(["send", *map(str, words)])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def saved(deliver, tmp_path):
    """One file with three steps, a line each."""
    delivery = deliver(directory=tmp_path / "saved")
    for batch in steps(3):
        change(batch, 0, links=[Link(5, 6, {"why": "caller"})])
        change(batch, 1, attributes={"loss": float("inf"), "shape": (2, 3), "name": "é"})
        delivery.submit([batch])
        delivery.flush(within())
    delivery.shutdown(within())
    return next(tmp_path.rglob("*.jsonl"))


def spool(deliver, server, batches, **arguments):
    server.stop()
    delivery = deliver(**server.settings, **arguments)
    delivery.submit(batches)
    delivery.shutdown(within())
    server.start()


def described(spans):
    return [{**vars(span), "parent": None, "children": None} for span in spans]


def test_saved_files_arrive_as_they_were_written_and_stay(send, saved, server):
    server.script, server.size_limit = [Answer(503)], 1000
    flags = ["--endpoint", server.endpoint, "--protocol", server.protocol, "--headers", "a=b"]
    code, output = send(saved.parents[1], *flags)
    assert (code, output.split(" to ")[0]) == (0, "Sent 15 spans")
    assert described(server.spans()) == described(read_directory(saved.parent))
    assert server.requests[0].headers["a"] == "b"


def test_nan_and_infinity_that_were_saved_as_doubles_are_sent_as_text(send, http_server, tmp_path):
    def pairs(**values):
        return [{"key": key, "value": value} for key, value in values.items()]

    numbers = {"array_value": {"values": [{"double_value": 1.5}, {"double_value": -math.inf}]}}
    attributes = pairs(loss={"double_value": math.nan}, norms=numbers, rate={"double_value": 0.5})
    ids = {"trace_id": b"t" * 16, "span_id": b"s" * 8}
    one = {
        **ids,
        "name": "step",
        "start_time_unix_nano": 1,
        "end_time_unix_nano": 2,
        "attributes": attributes,
    }
    one |= {
        "events": [{"name": "spike", "attributes": attributes}],
        "links": [ids | {"attributes": attributes}],
    }
    old = ExportTraceServiceRequest(
        resource_spans=[{"resource": {"attributes": attributes}, "scope_spans": [{"spans": [one]}]}]
    )
    (tmp_path / "old.jsonl").write_text(json.dumps(as_otlp_json(old)) + "\n")
    (tmp_path / "old.spool").write_bytes(HEADER + packed_record(old.SerializeToString(), 1))

    assert send(tmp_path, "--endpoint", http_server.endpoint)[0] == 0
    expected = {"loss": "NaN", "norms": ["1.5", "-Infinity"], "rate": 0.5}
    from_file, from_spool = http_server.requests
    for request in (from_file, from_spool):
        (sent,) = from_otlp_json([as_otlp_json(request.message)])
        assert (sent.attributes, sent.resource, sent.events) == (expected, expected, [("spike", expected)])
        assert request.spans[0].links[0].attributes[0].value.string_value == "NaN"


def test_the_command_given_at_exit_sends_the_spool_once(send, deliver, server, caplog, tmp_path):
    spool(deliver, server, [*steps(3), step(3, precious=True)])
    words = shlex.split(caplog.messages[-1].partition("otel-torch send")[2])
    assert send(*words)[0] == 0
    assert len(server.spans()) == 20
    assert list(tmp_path.rglob("*.spool*")) == []


def test_a_spool_survives_a_refusal_and_resumes_where_it_stopped(send, deliver, http_server, tmp_path):
    spool(deliver, http_server, steps(100, noise=1000))
    http_server.script = [Answer(401)]
    code, output = send(tmp_path, "--endpoint", http_server.endpoint)
    assert (code, len(http_server.requests)) == (1, 1)
    assert "credentials" in output
    http_server.script = [Answer(), Answer(400)]
    assert send(tmp_path, "--endpoint", http_server.endpoint)[0] == 1
    assert send(tmp_path, "--endpoint", http_server.endpoint)[0] == 0
    assert len(http_server.spans()) == 500


def test_a_running_jobs_spool_can_be_sent_and_the_job_does_not_repeat_it(
    send, deliver, http_server, tmp_path
):
    http_server.default = HANG
    delivery = deliver(**http_server.settings)
    delivery.submit([step(0)])
    wait_until(lambda: http_server.requests)
    delivery.submit([step(1)])
    wait_until(lambda: counts(delivery.stats(), "otlp") == {"spooled": 10})
    with OtlpServer() as other:
        assert send(tmp_path, "--endpoint", other.endpoint)[0] == 0
    assert len(other.spans()) == 10
    http_server.recover()
    assert delivery.flush(within())
    assert {span["torch.step"] for span in http_server.spans()} == {0}  # it was on its way already


def test_spans_in_both_the_files_and_the_spool_are_sent_once(send, deliver, http_server, tmp_path):
    spool(deliver, http_server, steps(2), directory=tmp_path)
    code, output = send(tmp_path, "--endpoint", http_server.endpoint)
    assert (code, len(http_server.spans())) == (0, 10)
    assert "passing over" in output


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda line: "oops", "not JSON"),
        (lambda line: line.replace('"spanId":"0', '"spanId":"x', 1), "spanId"),
        (
            lambda line: line.replace('"startTimeUnixNano":"', '"startTimeUnixNano":"noon', 1),
            "startTimeUnixNano",
        ),
        (lambda line: json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [{}]}]}]}), "traceId"),
    ],
)
def test_a_bad_line_is_named_and_the_rest_is_sent(send, saved, http_server, spoil, cause):
    first, second, third = saved.read_text().splitlines()
    saved.write_text(f"{first}\n{spoil(second)}\n{third}\n")
    code, output = send(saved, "--endpoint", http_server.endpoint)
    assert (code, len(http_server.spans())) == (1, 10)
    assert f"{saved}, line 2" in output
    assert cause in output


def test_a_last_line_cut_short_is_no_failure(send, saved, http_server):
    saved.write_bytes(saved.read_bytes()[:-100])
    code, output = send(saved, "--endpoint", http_server.endpoint)
    assert (code, len(http_server.spans())) == (0, 10)
    assert "cut short" in output


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"otel-torch spool 2\n", "newer otel-torch"),
        (b"something else entirely", "not a spool file"),
        (b"otel-torch spool 1\n\0\1\0\0\0\2\0\0\0no", "damaged at byte 19"),
        (HEADER + packed_record(b"not protobuf", 1), "damaged at byte 19"),
    ],
)
def test_a_spool_file_that_cannot_be_read_is_named_and_kept(send, http_server, tmp_path, content, cause):
    (path := tmp_path / "a.spool").write_bytes(content)
    code, output = send(path, "--endpoint", http_server.endpoint)
    assert (code, path.exists()) == (1, True)
    assert cause in output


def test_rejected_spans_are_counted_and_fail_the_command(send, saved, http_server):
    http_server.default = Answer(rejected=4, message="too old")
    code, output = send(saved, "--endpoint", http_server.endpoint)
    assert code == 1
    assert all(words in output for words in ("Sent 11 spans", "rejected 4", "too old"))


def test_mistakes_are_named(send, saved, http_server, tmp_path):
    http_server.stop()
    (tmp_path / "empty").mkdir()
    for words, expected, cause in [
        ([saved], 2, "give --endpoint"),
        ([tmp_path / "missing", "--endpoint", http_server.endpoint], 1, "No such file"),
        ([tmp_path / "empty", "--endpoint", http_server.endpoint], 1, "no trace files"),
        ([saved, "--endpoint", http_server.endpoint], 1, "Connection refused"),
    ]:
        code, output = send(*words)
        assert (code, cause in output) == (expected, True), output
