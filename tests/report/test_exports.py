"""The data as people take it away: `load()`, CSV and Parquet."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import otel_torch
from tests.report.by_hand import Trace
from tests.report.checks import about
from tests.report.synthetic import Delay, Job

JOB = Job(steps=12, delays=[Delay("data", 30, [1])], pauses=[Delay("eval", 300, [0], [5])])


@pytest.fixture
def source(tmp_path):
    return JOB.write(tmp_path / "traces")


def test_load_gives_the_spans_the_steps_and_the_report(report, source):
    run = otel_torch.load(source)
    assert run.report == report(source)
    written = [
        (s["traceId"], int(s["spanId"], 16), s["name"]) for spans in JOB.spans().values() for s in spans
    ]
    spans = run.spans.to_pylist()
    assert sorted((span["trace_id"], span["span_id"], span["name"]) for span in spans) == sorted(written)
    attributes = {key: json.loads(text) for key, text in spans[0]["attributes"]}
    assert attributes == {"torch.pass": "step", "torch.batch.shape": [8, 512]}

    rows = run.steps.to_pylist()
    assert [(row["step"], row["rank"]) for row in rows] == [
        (step, rank) for step in range(12) for rank in (0, 1)
    ]
    assert (rows[7]["data_ms"], rows[7]["forward_ms"]) == (about(34), about(30))
    for row in rows:
        parts = [value for name, value in row.items() if name.endswith("_ms") and name != "duration_ms"]
        assert sum(parts) == pytest.approx(row["duration_ms"])


@pytest.mark.parametrize("steps", [range(3, 5), slice(3, 5), (3, 5), "3:5"])
def test_load_takes_a_run_and_steps(source, steps):
    Job(run_id="newer", start_s=100).write(source)
    assert otel_torch.load(source, run="synthetic", steps=steps).steps["step"].to_pylist() == [3, 3, 4, 4]


def test_load_names_what_is_wrong(source):
    with pytest.raises(ValueError, match="steps accepts A:B"):
        otel_torch.load(source, steps="5:2")
    with pytest.raises(TypeError, match="steps accepts a number"):
        otel_torch.load(source, steps=1.5)
    with pytest.raises(Exception, match="absent: No such file"):
        otel_torch.load(source / "absent")
    (source / "odd.jsonl").write_text("oops\n")
    with pytest.warns(UserWarning, match=r"odd\.jsonl, line 1: not JSON") as caught:
        assert otel_torch.load(source).report["steps"] == 12
    assert caught[0].filename == __file__


def test_notebook_shows_the_report_with_names_as_text(tmp_path):
    trace = Trace()
    trace.add("user", "<img src=x>", 0, 10)
    run = otel_torch.load(trace.write(tmp_path))
    assert "&lt;img src=x&gt;" in run._repr_html_()
    assert "<img" not in run._repr_html_()
    assert (repr(run).splitlines()[0], run.steps.num_rows) == (f"State unknown. {run.report['verdict']}", 0)


def test_training_process_imports_none_of_the_reports_libraries(jobs):
    script = """
        import sys, otel_torch

        otel_torch.configure(directory="traces")
        with otel_torch.span("work"):
            pass
        otel_torch.shutdown()
        assert not {"numpy", "pyarrow", "msgspec", "rich", "otel_torch._report"} & sys.modules.keys()
        assert otel_torch.load("traces").spans["name"].to_pylist() == ["work"]
        assert "torch" not in sys.modules
    """
    jobs.run(script, fresh=True)


def test_csv_is_the_table_of_steps(command, source, tmp_path):
    assert command(source, "--csv", tmp_path / "steps.csv").code == 0
    rows, steps = (
        list(csv.DictReader((tmp_path / "steps.csv").read_text().splitlines())),
        otel_torch.load(source).steps,
    )
    assert list(rows[0]) == steps.column_names
    assert [float(row["data_ms"]) for row in rows] == steps["data_ms"].to_pylist()


def test_names_in_a_csv_are_no_formulas_and_take_no_other_column(command, tmp_path):
    trace = Trace()
    trace.add("rank", "rank 0", 0, 100, step=0)
    for place, name in enumerate(['=HYPERLINK("x")', "@sum", "a,\nb", "duration"]):
        trace.add("user", name, place * 10, place * 10 + 5, step=0)
    path = trace.write(tmp_path)
    path.write_text(path.read_text().replace("service.name", "host.name").replace('"train"', '"-1+2"'))
    command(path, "--csv", tmp_path / "steps.csv")
    with (tmp_path / "steps.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    names = ['\'=HYPERLINK("x")_ms', "'@sum_ms", "a,\nb_ms", "span_duration_ms", "duration_ms", "machine"]
    assert [row[name] for name in names] == ["5", "5", "5", "5", "100", "'-1+2"]


@pytest.mark.parametrize("flags", [(), ("--steps", "4:8")])
def test_report_reads_its_own_parquet(command, report, tmp_path, flags):
    source = Job(steps=14, hang=(1, 12, "data"), sample_every=2, totals=True).write(tmp_path / "traces")
    assert command(source, "--parquet", tmp_path / "run.parquet").code == 0
    assert report(tmp_path / "run.parquet", *flags) == report(source, *flags)
    assert (
        otel_torch.load(tmp_path / "run.parquet").spans.to_pylist()
        == otel_torch.load(source).spans.to_pylist()
    )


def test_parquet_that_is_not_ours_or_damaged_is_refused_with_the_cause(command, source, tmp_path):
    path = tmp_path / "run.parquet"
    command(source, "--parquet", path)
    assert "no run is named 'other'" in command(path, "--run", "other").stderr
    path.write_bytes(path.read_bytes()[:-20])
    assert "run.parquet: damaged Parquet" in command(path).stderr
    pq.write_table(pa.table({"loss": [1.0]}), path)
    outcome = command(path)
    assert (outcome.code, "has no column 'trace_id'" in outcome.stderr) == (1, True)
