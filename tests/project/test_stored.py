"""What a release stored opens, whole, in every later one. Add to `stored/`; never change it.

`v1` is ten steps of two DDP ranks, rank 1 with 200 ms more in its loader, as trace files and as a spool.
`status-v1` has the status and trace files of such a job, in which rank 1 is killed in step 12.
`parquet-v1` is what `report --parquet` made of those.
"""

import json
import shutil
from pathlib import Path

import pytest

from otel_torch._cli.main import main
from tests.support.otlp_server import OtlpServer
from tests.support.traces import read_directory

V1 = Path(__file__).with_name("stored") / "v1"


def test_report_reads_the_files(capsys):
    assert main(["report", str(V1), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    fields = "verdict steps_run warm_up_steps step_ms notes by_rank slowest_steps rpc outside_steps attempts"
    assert report.keys() >= set(fields.split())
    assert (report["run_id"], report["steps"], report["ranks"]) == ("v1", 10, [0, 1])
    assert report["state"] == "unknown"
    (finding,) = report["findings"]
    assert (finding["kind"], finding["ranks"], finding["phase"]) == ("straggler", [1], "data")
    assert finding["cost_ms_per_step"] == pytest.approx(200, rel=0.05)
    assert finding["trace_ids"] and finding["message"]


@pytest.mark.parametrize("part", [".", "spool"])
def test_send_delivers_every_span(tmp_path, part):
    def contents(spans):
        return {span.span_id: (span.name, span.parent_id, span.start, span.attributes) for span in spans}

    copy = shutil.copytree(V1, tmp_path / "v1")
    with OtlpServer() as server:
        assert main(["send", str(copy / part), "--endpoint", server.endpoint]) == 0
        assert len(server.spans()) == 168
        assert contents(server.spans()) == contents(read_directory(V1))


@pytest.mark.parametrize("source", ["status-v1", "parquet-v1/spans.parquet"])
def test_report_reads_how_a_job_died_and_its_slow_line(capsys, source):
    assert main(["report", str(V1.parent / source), "--json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert (report["state"], report["steps"], printed.err) == ("failed", 12, "")
    crash, straggler = report["findings"]
    assert (crash["ranks"], crash["steps"], crash["phase"]) == ([1], [12], "data")
    assert crash["details"]["signal"] == "SIGKILL"
    assert straggler["code"][0] == {"file": "/srv/job/train.py", "line": 13, "function": "__getitem__"}
