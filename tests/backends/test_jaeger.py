"""Training scripts, traced into a real Jaeger and read back."""

import json
import re

import pytest

from tests.backends.training import TRAIN, assert_whole_steps, train_traced
from tests.support.processes import ROOT, free_port
from tests.support.traces import read_directory

pytestmark = pytest.mark.backend


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_an_unmodified_script_gives_one_trace_a_step_with_every_rank(jobs, jaeger, protocol):
    endpoint = (jaeger.grpc_endpoint if protocol == "grpc" else jaeger.http_endpoint).removeprefix("http://")
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]

    jobs.command(
        "otel-torch", "run", "--endpoint", endpoint, "--protocol", protocol, "--", *torchrun, TRAIN, 5
    )

    assert jaeger.services() == ["train"]
    assert jaeger.warnings() == []
    spans = jaeger.spans()
    assert_whole_steps(spans.of_kind("step"), steps=5, ranks=2)
    for span in spans:
        assert (span["torch.clock"], span["torch.node.id"]) == ("host", 0)
        assert span.resource["torch.local_rank"] == span["torch.rank"]
        assert (span.resource["torch.world_size"], span.resource["torch.node.rank"]) == (2, 0)
    distinct = {"torch.run.id": 1, "torch.run.attempt": 1, "host.name": 1, "service.instance.id": 2}
    assert {name: len({span.resource[name] for span in spans}) for name in distinct} == distinct
    for backward in spans.named("backward"):
        assert "all_reduce" in [child.name for child in backward.children]


def test_without_the_lowest_rank_the_others_still_arrive_but_with_no_root(jobs, jaeger):
    script = f"""
        import os, runpy, otel_torch
        if os.environ["RANK"] != "0":
            otel_torch.instrument()
        runpy.run_path({str(TRAIN)!r})
    """
    jobs.ranks(3, script, 4, env={"OTEL_TORCH_ENDPOINT": jaeger.http_endpoint})

    spans = jaeger.spans()
    assert spans.of_kind("step") == []
    for trace_id in {span.trace_id for span in spans.of_kind("rank")}:
        assert sorted(s.name for s in jaeger.trace(trace_id) if s.parent is None) == ["rank 1", "rank 2"]
    assert ["parent" in warning for warning in jaeger.warnings()] == [True] * 8


def test_a_saved_file_passes_the_conversion_behind_jaegers_upload_page(jobs, jaeger, tmp_path):
    train_traced(jobs, 3, OTEL_TORCH_DIRECTORY=tmp_path / "saved")
    lines = [line for path in (tmp_path / "saved").rglob("*.jsonl") for line in path.read_text().splitlines()]
    # The page joins the lines like this before it posts them.
    joined = {"resourceSpans": [part for line in lines for part in json.loads(line)["resourceSpans"]]}

    traces = jaeger.ask("/api/transform", body=json.dumps(joined).encode())["data"]

    spans = [span for trace in traces for span in trace["spans"]]
    assert {(s["spanID"], s["operationName"], s["startTime"]) for s in spans} == {
        (s.span_id, s.name, s.start // 1000) for s in read_directory(tmp_path / "saved")
    }
    assert [span["operationName"] for span in spans].count("step") == 3
    assert not any(span["warnings"] for span in spans)


def documented_searches():
    """The rows of the table in docs/guides/queries.md, as the search form would send them."""
    section = (ROOT / "docs/guides/queries.md").read_text().split("## Jaeger")[1].split("## Tempo")[0]
    rows = re.findall(r"^\| (.+?) \|(.*?)\|(.*?)\|(.*?)\|$", section, re.M)[1:]
    for question, *cells in rows:
        operation, tags, duration = (cell.strip(" `") for cell in cells)
        tags = json.dumps(dict(tag.split("=") for tag in tags.split()))
        yield question, {"operation": operation, "tags": tags, "minDuration": duration}


EVENTFUL = """
    import os, time, torch, otel_torch

    otel_torch.configure(service_name="eventful", run_id="baseline", sample_every=3, stall_timeout=2)
    otel_torch.instrument()
    torch.distributed.init_process_group("gloo")

    class Batches(torch.utils.data.Dataset):
        def __len__(self):
            return 60

        def __getitem__(self, step):
            time.sleep({(40, "1"): 0.7, (50, "1"): 5}.get((step, os.environ["RANK"]), 0.005))
            return torch.ones(4)

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, batch in enumerate(torch.utils.data.DataLoader(Batches())):
        model(batch).sum().backward()
        if step == 54:
            try:
                with otel_torch.span("upload"):
                    raise OSError("no room")
            except OSError:
                pass
        if step == 57:
            torch.compile(lambda x: x + 1, backend="eager")(batch)
        optimizer.step()
"""


def test_the_documented_searches_find_their_steps(jobs, jaeger):
    jobs.ranks(2, EVENTFUL, env={"OTEL_TORCH_ENDPOINT": jaeger.http_endpoint})
    expected = {
        "Step 3": 3,
        "One run": 6,
        "Slow steps": 40,
        "Slow fetches": 40,
        "Failed": 54,
        "being slow": 40,
        "Stuck": 50,
        "Compiling": 57,
    }

    for (question, form), (words, step) in zip(documented_searches(), expected.items(), strict=True):
        assert words in question
        traces = jaeger.search("eventful", **form)
        tags = [tag for trace in traces for span in trace["spans"] for tag in span["tags"]]
        found = {tag["value"] for tag in tags if tag["key"] == "torch.step"}
        assert step in found, question
        assert words == "One run" or len(found) < 20, question
