import json
import sys
from collections import defaultdict

import pytest

from tests.report.by_hand import Trace, collective
from tests.report.synthetic import Delay, Job


def test_verdict_comes_first_and_then_the_tables(command, tmp_path):
    job = Job(
        ranks=2,
        style="pipeline",
        stage_loads=(1, 1),
        steps=40,
        delays=[Delay("other", 300, [1], [9, 19, 29])],
    )
    verdict, *rest = command(
        job.write(tmp_path), "--trace-url", "http://localhost:16686/"
    ).stdout.splitlines()
    assert verdict.startswith("State unknown. Rank 1 loses 300 ms outside any span")
    titles = [line.partition(" (")[0] for line in rest if line[:1].isalpha()]
    assert titles[1:] == [
        "Findings, costliest first",
        "Phases by rank",
        "Waiting against working",
        "Slowest steps",
    ]
    assert any(line.split()[:3] == ["1", "not", "seen"] for line in rest)
    assert any(line.strip().startswith("http://localhost:16686/trace/") for line in rest)


def test_large_job_shows_few_ranks_and_the_slow_one_among_them(command, tmp_path):
    lines = command(
        Job(ranks=64, steps=8, delays=[Delay("data", 30, [41])]).write(tmp_path)
    ).stdout.splitlines()
    assert len(lines) < 60
    assert [line.split()[0] for line in lines if line.split()[:1] in (["41"], ["median"])] == [
        "41",
        "median",
    ] * 2


def test_one_step_is_shown_as_a_tree_with_ranks_side_by_side(command, tmp_path):
    trace = Trace(ranks=2)
    for rank, loaded in enumerate([5, 35]):
        place = {"rank": rank, "step": 7}
        top = trace.add("rank", "rank", 0, 100, **place)
        trace.add("phase", "data", 0, loaded, parent=top, **place)
        backward = trace.add("phase", "backward", loaded, 90, parent=top, **place)
        for sequence in (0, 1):
            start = loaded + 20 * sequence
            trace.add(
                "collective", "all_reduce", start, start + 10, collective(sequence), parent=backward, **place
            )
    trace.add("user", "[bold]log", 90, 96, parent=top, error="", **place)
    lines = command(trace.write(tmp_path), "--steps", "7").stdout.splitlines()
    first = lines.index("Step 7 (ms)")
    assert lines[first + 1 : first + 8] == [
        "  span                      rank 0      rank 1",
        "  step                       100.0       100.0",
        "  ├─ data                      5.0        35.0",
        "  ├─ backward                 85.0        55.0",
        "  │  └─ all_reduce       (2x) 20.0   (2x) 20.0",
        "  ├─ [bold]log                   -  failed 6.0",
        "  └─ (outside any span)       10.0         4.0",
    ]


def test_time_in_no_span_has_one_name_for_people_and_its_old_one_in_json(command, report, tmp_path):
    source = Job(delays=[Delay("other", 30, [1])]).write(tmp_path)
    text = command(source).stdout
    assert text.startswith("State unknown. Rank 1 is slow outside any span")
    assert "optimizer  outside any span" in text
    assert "other" not in text.replace("the others", "").split()
    assert report(source)["findings"][0]["phase"] == "other"


def test_names_cannot_control_the_terminal(command, tmp_path):
    name, trace = "\x1b[2J\x9b31m\rforged\n\u202e\ud800", Trace(ranks=2)
    for step in range(10):
        for rank in (0, 1):
            trace.add("rank", "rank", step * 100, step * 100 + 100, rank=rank, step=step)
        trace.add("user", name, step * 100, step * 100 + 50, step=step, error=name)
    outcome = command(trace.write(tmp_path))
    assert r"slow in \x1b[2J\x9b31m\rforged\n\u202e\ud800:" in outcome.stdout
    assert outcome.stdout.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "flag",
    ["--steps=5:5", "--steps=a:b", "--steps=1-9", "--since=soon", "--html=.", "--perfetto=absent/trace.json"],
)
def test_wrong_flag_says_what_it_accepts(command, tmp_path, flag):
    outcome = command(tmp_path, flag)
    assert outcome.code == 2
    assert f"{flag.partition('=')[0]}: accepts" in outcome.stderr


def test_link_must_be_http(command, tmp_path):
    assert "accepts an http(s) URL" in command(tmp_path, "--trace-url", "javascript:{trace_id}").stderr


def test_imports_no_torch_and_shows_progress_on_long_work(jobs, tmp_path):
    Job(delays=[Delay("data", 30, [1])]).write(tmp_path / "traces")
    script = """
        import itertools, sys, time
        from otel_torch._cli.main import main

        seconds = itertools.count(step=100)
        time.monotonic = lambda: next(seconds)
        assert main(["report", "traces", "--html", "page.html", "--perfetto", "trace.json"]) == 0
        assert not {"torch", "grpc"} & sys.modules.keys()
    """
    process = jobs.run(script, fresh=True, env={"PYTHONIOENCODING": "ascii"})
    assert process.stdout.startswith("State unknown. Rank 1 is slow in data")
    assert "reading file 2 of 2, 450 spans so far" in process.stderr


def test_reader_that_stops_early_is_no_error(jobs, tmp_path):
    Job(ranks=300, steps=1).write(tmp_path / "traces")
    pipeline = f"set -o pipefail; {sys.executable} -m otel_torch report traces --json | head -c 1"
    assert "Error" not in jobs.command("bash", "-c", pipeline).stderr


def test_perfetto_file_has_aligned_tracks_whose_slices_nest(command, tmp_path):
    job = Job(ranks=2, steps=5, ranks_per_machine=1, skew_ms=5000, delays=[Delay("data", 60, [1])])
    assert command(job.write(tmp_path / "traces"), "--perfetto", tmp_path / "trace.json").code == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == 2 * 5 * 7
    assert [e["args"]["name"] for e in events if e["name"] == "process_name"] == ["rank 0", "rank 1"]
    open_ends, ends = defaultdict(list), defaultdict(list)
    for event in slices:
        stack, end = open_ends[event["tid"]], event["ts"] + event["dur"]
        stack[:] = [other for other in stack if other > event["ts"]]
        assert event["ts"] >= 0 and all(end <= other for other in stack)
        stack.append(end)
        if event["name"] == "all_reduce":
            ends[event["args"]["torch.collective.sequence"]].append(end)
    assert all(abs(first - second) < 1000 for first, second in ends.values())


def test_perfetto_file_has_a_track_for_each_stream(command, tmp_path):
    trace = Trace()
    for stream in (7, 20):
        device = {"torch.device.name": "cuda:0", "torch.device.stream": stream}
        trace.add("user", "work", 0, 10, {**device, "torch.loss": float("nan")})
    command(trace.write(tmp_path), "--perfetto", tmp_path / "trace")
    events = json.loads((tmp_path / "trace").read_text(), parse_constant=pytest.fail)["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "thread_name"]
    assert names == ["cuda:0 stream 7", "cuda:0 stream 20"]
