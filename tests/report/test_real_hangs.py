"""Real gloo jobs that hang. `hanging.py` has the faults, and marks the lines that a report must name."""

import functools
import json
import shutil
import time
from pathlib import Path

import pytest

import otel_torch
from tests.report.checks import found
from tests.report.tempo import Tempo
from tests.support.processes import PATIENCE, wait_until
from tests.support.traces import read_directory

SCRIPT = Path(__file__).with_name("hanging.py")
MARKS = {number: line.rpartition("  # ")[2] for number, line in enumerate(SCRIPT.read_text().splitlines(), 1)}


@pytest.fixture
def start(jobs):
    def start(how, ranks, **env):
        (jobs.directory / "traces").mkdir()
        defaults = {"OTEL_TORCH_STALL_TIMEOUT": 1, "TORCH_FR_BUFFER_SIZE": 2000}
        return jobs.start_ranks(ranks, SCRIPT, how, env=defaults | env)

    return start


@pytest.fixture
def read(report, jobs):
    return functools.partial(report, jobs.directory / "traces")


def hangs(report):
    """Of each: how, the ranks, the step, the ranks that wait, and the marked lines."""
    return [
        (
            hang["details"].get("divergence", hang["details"]["how"]),
            hang["ranks"],
            hang["steps"],
            hang["details"]["waiting_ranks"],
            [MARKS[frame["line"]] for frame in shown_lines(hang) if frame and frame["file"] == str(SCRIPT)],
        )
        for hang in report["findings"]
        if hang["kind"] == "hang"
    ]


def shown_lines(hang):
    return [side["frame"] for side in hang["details"].get("sides", [hang["details"]])]


def await_hang(read, expected):
    """Each rank reports in its own time, and under load one may stall for a moment anywhere."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        time.sleep(0.3)
        try:
            if hangs(report := read()) == [expected]:
                break
        except AssertionError:
            continue  # there are no files yet
    assert hangs(report) == [expected], report["verdict"]
    return report


@pytest.mark.parametrize(
    ("how", "ranks", "expected", "words"),
    [
        ("chain", 4, ("stuck", [3], [5], [0, 1, 2], ["read"]), "Rank 2 waits for it in recv from rank 3"),
        ("receives", 2, ("cycle", [0, 1], [5], [], ["receive", "receive"]), "wait for one another in step 5"),
        ("between epochs", 2, ("stuck", [0], [], [1], ["read"]), "after step 7"),
        ("before training", 2, ("stuck", [1], [], [0], ["read"]), "Rank 0 waits for it in broadcast"),
        ("continue", 2, ("skipped_batch", [1], [5], [0], ["barrier", "backward"]), "Rank 1 skipped a batch"),
        ("order", 3, ("other_branch", [1], [5], [0, 2], ["twins", "twins"]), "Rank 1 took another branch"),
        ("gil", 2, ("frozen", [1], [5], [0], ["gil"]), "the process was alive"),
        ("kill", 2, ("absent", [1], [5], [0], ["backward"]), "its process is dead"),
        (
            "extra",
            2,
            ("extra_collective", [1], [5], [0], ["extra", "backward"]),
            "extra collective in step 5",
        ),
        ("skip", 2, ("skipped_collective", [1], [5], [0], ["forward", "reduce"]), "Rank 1 skipped"),
        ("branch", 3, ("other_branch", [1], [5], [0, 2], ["gather", "reduce"]), "took another branch"),
        (
            "validation",
            2,
            ("extra_collective", [0], [7], [1], ["validate", "barrier"]),
            "in an evaluation after step 7 that the others did not run. Rank 0 is in broadcast",
        ),
        (
            "uneven",
            2,
            ("out_of_data", [1], [6], [0], ["barrier", "forward"]),
            "its loader ended after 6 batches, while rank 0 went on to batch 7",
        ),
        ("uneven, no barrier", 2, ("out_of_data", [1], [12], [0], ["read", "forward"]), "had 8 in an epoch"),
        ("break", 2, ("left_loop", [1], [6], [0], ["barrier", "forward"]), "left its loop over the data"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 19 else "",
)
def test_hang_is_explained_while_it_lasts_and_after_a_kill(jobs, start, read, how, ranks, expected, words):
    start(how, ranks)
    live = await_hang(read, expected)
    assert words in live["verdict"]
    jobs.close()
    after = read()
    assert (live["state"], after["state"], hangs(after)) == ("stuck", "stuck", [expected])


def test_backend_gives_the_same_answer_as_the_files(jobs, start, read, report):
    expected = ("out_of_data", [1], [6], [0], ["barrier", "forward"])
    start("uneven", 2)
    await_hang(read, expected)
    jobs.close()
    lines = [line for path in jobs.directory.rglob("*.jsonl") for line in path.read_text().split("\n")[:-1]]
    with Tempo(list(map(json.loads, lines))) as tempo:
        result = report(tempo.url)
    assert (result["state"], hangs(result)) == ("stuck", [expected])
    assert "join()" in result["findings"][0]["advice"]


def test_stopped_process_is_frozen_and_not_dead(start, read):
    start("stop", 2)
    assert await_hang(read, ("frozen", [1], [5], [0], []))["state"] == "stuck"


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("sleep", ("stuck", [1], [5], [0], ["read"])),
        ("uneven", ("out_of_data", [1], [6], [0], ["barrier", "forward"])),
    ],
)
def test_collective_that_times_out_before_the_stall_timeout_is_a_hang(jobs, start, read, how, expected):
    first, _ = start(how, 2, OTEL_TORCH_STALL_TIMEOUT=1000, TIMEOUT=3)
    first.wait(expect=None)
    await_hang(read, expected)
    jobs.close()
    report = read()
    assert (report["state"], hangs(report), found(report, "crash")) == ("failed", [expected], [])


def test_rank_that_runs_out_of_data_and_exits(start, read):
    for process in start("uneven, exit", 2, OTEL_TORCH_STALL_TIMEOUT=1000):
        process.wait(expect=None)
    report = read()
    assert (report["state"], report["findings"][0]["ranks"]) == ("failed", [1])
    assert "its loader ended after 6 batches" in report["verdict"]


def test_slow_work_after_the_last_step_is_no_hang(jobs, start, read):
    processes = start("upload", 2)
    await_hang(read, ("stuck", [0, 1], [], [], ["upload"]))
    (jobs.directory / "uploaded").touch()
    for process in processes:
        process.wait()
    report = read()
    assert (report["state"], hangs(report)) == ("finished", [])


def test_slow_import_is_no_stall_in_garbage_collection(jobs, start, read):
    slow = """
        import gc, pathlib, time
        while not pathlib.Path("imported").exists():
            gc.collect()
            time.sleep(0.2)
    """
    jobs.write(slow, "slow_module.py")
    processes = start("import", 2)
    wait_until(
        lambda: any(
            "slow_module" in stall["code.stacktrace"]
            for stall in read_directory(jobs.directory).of_kind("stall")
        )
    )
    (jobs.directory / "imported").touch()
    for process in processes:
        process.wait()
    report = read()
    # On a busy machine the collections themselves take long enough for a second, lesser finding.
    pause = next(each for each in report["findings"] if "slow_module.py" in each["message"])
    assert (report["state"], pause["ranks"], pause["details"]["cause"]) == ("finished", [1], "stall")


@pytest.mark.parametrize(
    ("how", "ranks", "expected"),
    [
        ("sleep", 3, ("stuck", [1], [5], [0, 2], ["read"])),
        ("order", 3, ("other_branch", [1], [5], [0, 2], ["twins", "twins"])),
        ("branch", 3, ("other_branch", [1], [5], [0, 2], ["gather", "reduce"])),
    ],
)
def test_gloos_dumps_name_the_rank_alone_and_beside_the_traces(jobs, start, read, how, ranks, expected):
    start(how, ranks)
    await_hang(read, expected)
    (jobs.directory / "dump now").touch()
    dumps = [jobs.directory / "traces" / f"rank_{rank}" for rank in range(ranks)]
    wait_until(lambda: all(dump.exists() for dump in dumps))
    assert hangs(read()) == [expected]

    (alone := jobs.directory / "alone").mkdir()
    for dump in dumps:
        shutil.copy(dump, alone)
    report = otel_torch.load(alone).report
    assert (report["state"], found(report)) == ("stuck", [("hang", [1], "other")])
    (alone / "rank_1").unlink()
    assert found(otel_torch.load(alone).report) == [("hang", [1], "other")]
