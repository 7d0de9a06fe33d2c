"""Files as users have them: saved by other programs, damaged, or still being written."""

import base64
import codecs
import copy
import gzip
import json
import os
import threading
from random import Random

import pytest
from google.protobuf.json_format import ParseDict
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from otel_torch._report.readers.errors import SourceError
from otel_torch._report.readers.files import MAX_DOCUMENT_BYTES, find_files, read_documents
from tests.report.checks import found, note
from tests.report.otlp import attributes, document, otlp_span, write_lines
from tests.report.synthetic import Delay, Job
from tests.report.tempo import as_protobuf_prints_it

JOB = Job(steps=10, delays=[Delay("data", 30, [1])])
DOCUMENTS = JOB.all_documents()
COMPACT = {"separators": (",", ":")}
LINES = [json.dumps(part, **COMPACT).encode() for part in DOCUMENTS]
PLAIN = b"\n".join(LINES) + b"\n"
FOREIGN = document({"service.name": "shop"}, [otlp_span(1, 2, 0, "GET /", 5, 2**62, {"http.status": 200})])


def collector_protobuf():
    messages = [
        ParseDict(as_protobuf_prints_it(part), TracesData()).SerializeToString() for part in DOCUMENTS
    ]
    return b"".join(len(message).to_bytes(4, "big") + message for message in messages)


def numbers_unquoted(value):
    if isinstance(value, dict):
        is_number = ("intValue", "startTimeUnixNano", "endTimeUnixNano").__contains__
        return {key: int(item) if is_number(key) else numbers_unquoted(item) for key, item in value.items()}
    return [numbers_unquoted(item) for item in value] if isinstance(value, list) else value


def under_an_applications_provider():
    documents = copy.deepcopy(DOCUMENTS)
    for part in documents:
        part["resourceSpans"][0]["resource"]["attributes"] = attributes({"host.name": "node0"})
    return json.dumps(documents).encode()


FORMS = {
    "blank lines": b"\n \n" + b"\n\n".join(LINES) + b"\n\n",
    "with spaces": "\n".join(map(json.dumps, DOCUMENTS)).encode(),
    "spaces between spans": PLAIN.replace(b'},{"traceId"', b'}, {"traceId"'),
    "no last newline": PLAIN.rstrip(),
    "CRLF": PLAIN.replace(b"\n", b"\r\n"),
    "BOM": codecs.BOM_UTF8 + PLAIN,
    "BOMs from cat": b"".join(codecs.BOM_UTF8 + line + b"\n" for line in LINES),
    "UTF-16": PLAIN.decode().encode("utf-16"),
    "gzip": gzip.compress(codecs.BOM_UTF8 + PLAIN),
    "gzip in parts": b"".join(gzip.compress(line + b"\n") for line in LINES),
    "zeros after a crash": PLAIN + bytes(4096),
    "duplicates": PLAIN * 2,
    "another service": json.dumps(FOREIGN).encode() + b"\n" + PLAIN,
    "the Collector's other signals": b'{"resourceMetrics":[]}\n{"resourceLogs":[]}\n{}\n' + PLAIN,
    "the Collector's protobuf": collector_protobuf(),
    "numbers unquoted": json.dumps(numbers_unquoted(DOCUMENTS)).encode(),
    "pretty-printed": "\n".join(json.dumps(part, indent=2) for part in DOCUMENTS).encode(),
    "a pretty-printed array": json.dumps(DOCUMENTS, indent=1).encode(),
    "Jaeger's API": "\n".join(json.dumps({"result": part}) for part in DOCUMENTS).encode(),
    "Tempo's API": json.dumps(
        [{"batches": as_protobuf_prints_it(d)["resourceSpans"]} for d in DOCUMENTS]
    ).encode(),
    "an application's provider": under_an_applications_provider(),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="saved.jsonl"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_report(report, saved, form):
    expected = report(saved(PLAIN))
    assert found(expected) == [("straggler", [1], "data")]
    assert report(saved(FORMS[form])) == expected


def test_documents_come_out_as_otlp_json(saved):
    def ids(documents):
        spans = (s for d in documents for s in d["resourceSpans"][0]["scopeSpans"][0]["spans"])
        return [
            (span["traceId"], span["spanId"], span.get("parentSpanId", ""), span["kind"]) for span in spans
        ]

    assert list(read_documents(saved(PLAIN + LINES[0][:99]))) == DOCUMENTS
    assert ids(read_documents(saved(FORMS["Tempo's API"]))) == ids(DOCUMENTS)
    with pytest.raises(SourceError, match=r"saved\.jsonl, line 3: not JSON"):
        list(read_documents(saved(PLAIN + b"oops\n" + PLAIN)))


@pytest.mark.parametrize("pack", [bytes, lambda content: gzip.compress(content)[:-8]], ids=["plain", "gzip"])
@pytest.mark.parametrize("length", [1, 5, 40, 1000, len(LINES[0]) - 1])
def test_last_line_cut_short(report, saved, pack, length):
    result = report(saved(pack(PLAIN + LINES[0][:length])))
    assert (result["steps"], found(result)) == (10, [("straggler", [1], "data")])
    assert "saved.jsonl, line 3" in note(result, "cut short")


def with_span(**changes):
    span = {**DOCUMENTS[0]["resourceSpans"][0]["scopeSpans"][0]["spans"][0], **changes}
    return json.dumps(
        document({}, [{key: value for key, value in span.items() if value is not None}]), **COMPACT
    ).encode()


def nested(depth):
    value = {"intValue": "1"}
    for _ in range(depth):
        value = {"arrayValue": {"values": [value]}}
    return [{"key": "deep", "value": value}, *attributes({"torch.kind": "user", "torch.rank": 0})]


DAMAGE = {
    "not JSON": b"step 3: loss 0.25",
    "ends in the middle of a value": LINES[0][:200],
    "not JSON: expecting ',' delimiter": LINES[0].replace(b'},{"traceId"', b'}{"traceId"', 1),
    "not JSON: expecting property name": LINES[0].replace(b'{"traceId"', b"{traceId", 1),
    "expected a JSON object": b"42",
    "neither OTLP nor Jaeger JSON: it has 'traceEvents'": b'{"traceEvents": []}',
    "'spanId' is missing": with_span(spanId=None),
    "wrong type or value": with_span(startTimeUnixNano="noon"),
    "impossible times": with_span(endTimeUnixNano="1"),
    "not 16 bytes in hex or base64": with_span(traceId="nonsense"),
    "torch.rank is missing, or not between": with_span(attributes=attributes({"torch.kind": "user"})),
    "'failed' is no status code": with_span(status={"code": "failed"}),
    "nested more than 32 levels": with_span(attributes=nested(33)),
    "values are nested": b"[" * 1_000_000,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_and_the_rest_is_read(command, saved, cause):
    path = saved(b"\n".join([LINES[0], DAMAGE[cause], LINES[1]]))
    outcome = command(path)
    assert outcome.stderr.startswith(f"otel-torch: {path}, line 2: ")
    assert cause in outcome.stderr
    assert (outcome.code, outcome.stdout[:29]) == (0, "State unknown. Rank 1 is slow")
    assert "could not be read" in outcome.stdout


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no spans from otel-torch"),
        (json.dumps(FOREIGN).encode(), "only 1 other span"),
        (LINES[0][:500], "line 1: the last line is cut short"),
        (b'{\n "resourceSpans": [\n  oops and more\n ]\n}', "line 3: not JSON"),
        (b"a,b\n" * 10_000, "line 10: too many problems"),
        (b"\x28\xb5\x2f\xfd" + bytes(9), "zstd"),
        (b"PK\x03\x04" + bytes(9), "zip"),
        (gzip.compress(PLAIN)[:20] + b"\xff" * 99, "damaged gzip"),
        (base64.b64decode("iVBORw0KGgoAAAANSUhEUg=="), "line 1: not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_without_our_spans_fails_with_its_cause(command, saved, content, words):
    outcome = command(saved(content))
    assert (outcome.code, outcome.stdout) == (1, "")
    assert words in outcome.stderr
    assert "saved.jsonl" in outcome.stderr


def test_endless_line_is_refused_without_being_read(command, saved):
    megabyte = gzip.compress(b"x" * 2**20)
    outcome = command(saved(gzip.compress(PLAIN) + megabyte * 50 * (MAX_DOCUMENT_BYTES >> 20)))
    assert "line 3: larger than 64 MiB" in outcome.stderr
    assert outcome.stdout.startswith("State unknown. Rank 1 is slow")


def test_line_just_under_the_limit_is_read(report, saved):
    large = attributes({"torch.kind": "user", "torch.rank": 0, "text": "x" * 63 * 10**6})
    line = json.loads(with_span(name="large", spanId="ab" * 8, traceId="cd" * 16, attributes=large))
    line["resourceSpans"][0]["resource"] = DOCUMENTS[0]["resourceSpans"][0]["resource"]
    result = report(saved(PLAIN + json.dumps(line).encode()))
    assert [row["name"] for row in result["outside_steps"]] == ["large"]


@pytest.mark.parametrize("code", [2, "2", "STATUS_CODE_ERROR", "Error"])
@pytest.mark.parametrize("indent", [None, 1])
def test_failure_is_read_however_its_code_is_spelled(report, saved, code, indent):
    documents = copy.deepcopy(DOCUMENTS)
    documents[0]["resourceSpans"][0]["scopeSpans"][0]["spans"][1]["status"] = {
        "code": code,
        "message": "boom",
    }
    result = report(saved("\n".join(json.dumps(part, indent=indent) for part in documents).encode()))
    assert note(result, "failed") == "1 span failed, first data of step 0 on rank 0: boom"


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


ODD_VALUES = [None, True, -1, 0, 2**70, "9" * 400, 1e400, "", "x", "\ud800", [], [1], {}, {"stringValue": 1}]
ODD_VALUES += [{"stringValue": "x"}, {"doubleValue": "NaN"}, {"intValue": "-5"}, {"intValue": "9" * 400}]
HUNG = json.dumps(Job(steps=4, sample_every=2, totals=True, hang=(1, 3, "data")).all_documents())


@settings(
    max_examples=150, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.integers())
def test_no_field_of_any_type_crashes_the_report(command, saved, tmp_path, seed):
    documents, random = json.loads(HUNG), Random(seed)
    for holder, key in random.sample(list(places(documents)), 6):
        holder[key] = copy.deepcopy(random.choice(ODD_VALUES))
    path = saved("\n".join(json.dumps(part, **COMPACT) for part in documents).encode())
    outcome = command(
        path, "--html", tmp_path / "page", "--perfetto", tmp_path / "trace", "--csv", tmp_path / "csv"
    )
    assert outcome.stdout if outcome.code == 0 else "saved.jsonl" in outcome.stderr


@pytest.mark.parametrize("own_folders", [True, False])
def test_newest_run_is_chosen_unless_told(command, report, tmp_path, own_folders):
    jobs = [Job(run_id="b", start_s=100, steps=11), Job(run_id="c", steps=12), Job(run_id="a", steps=13)]
    for job in jobs:
        job.write(tmp_path) if own_folders else write_lines(
            tmp_path / f"{job.run_id}.json", job.all_documents()
        )
    newest = report(tmp_path)
    assert (newest["run_id"], newest["steps"]) == ("b", 11)
    assert "'a'" in note(newest, "Other runs")
    assert report(tmp_path, "--run", "a")["steps"] == 13
    assert "no run is named 'd'; the runs are 'a', 'b' and 'c'" in command(tmp_path, "--run", "d").stderr


def test_other_runs_folders_are_not_read(report, tmp_path):
    for job in (Job(run_id="old"), Job(run_id="new", start_s=100)):
        job.write(tmp_path)
    with (tmp_path / "old" / "rank0-first.jsonl").open("a") as file:
        file.write("would be complained of\n")
    assert report(tmp_path)["run_id"] == "new"


def test_steps_skips_other_files_unread(command, report, tmp_path):
    job = Job(steps=40, delays=[Delay("data", 30, [1], range(20))], pauses=[Delay("eval", 900, [0], [9])])
    write_lines(tmp_path / "rank0.steps-0-39.jsonl", job.all_documents())
    (tmp_path / "rank0.steps-40-49.jsonl.gz").write_text("would be complained of\n")
    late = report(tmp_path, "--steps", "20:40")
    assert (late["steps"], late["warm_up_steps"], late["findings"]) == (20, 0, [])
    assert found(report(tmp_path, "--steps", ":20")) == [("pause", [0], "eval"), ("straggler", [1], "data")]
    assert report(tmp_path, "--steps", "7")["steps"] == 1
    assert "no step in the range" in command(tmp_path, "--steps", "50:").stderr


def test_file_renamed_while_reading_is_still_read(report, tmp_path):
    """The first file is a pipe, so the report has listed the second but cannot have opened it."""
    os.mkfifo(tmp_path / "a.jsonl")
    (tmp_path / "b.jsonl").write_bytes(LINES[1])

    def rotate():
        with (tmp_path / "a.jsonl").open("wb") as pipe:
            (tmp_path / "b.steps-0-9.jsonl.gz").write_bytes(gzip.compress(LINES[1]))
            (tmp_path / "b.jsonl").unlink()
            pipe.write(LINES[0])

    threading.Thread(target=rotate, daemon=True).start()
    assert report(tmp_path)["ranks"] == [0, 1]


def test_only_trace_files_are_looked_for(command, tmp_path):
    for name in ("a.jsonl", "b.JSON", "c.jsonl.gz", "._a.jsonl", "d.tmp", "report.html"):
        (tmp_path / name).touch()
    assert [path.name for path in find_files(tmp_path)] == ["a.jsonl", "b.JSON", "c.jsonl.gz"]
    (tmp_path / "empty").mkdir()
    assert "no trace files here" in command(tmp_path / "empty").stderr
    assert "absent: No such file or directory" in command(tmp_path / "absent").stderr
