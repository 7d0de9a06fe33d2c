"""Each command, used wrongly as a newcomer would. The error names its cause, and then what to do next."""

import itertools
import os
import shlex
import sys
import time
from types import SimpleNamespace

import pytest

from otel_torch._cli.main import main
from tests.report.synthetic import Job
from tests.support.otlp_server import OtlpServer
from tests.support.processes import free_port

TRACES = "give the directory that the job wrote to"
QUERY_API = "give the address of Jaeger's query API"
RUNS = "no run is named 'typo'; the runs are 'synthetic'"

# The command line, its exit code, the cause, and what to do next.
MISTAKES = [
    ("repotr", 2, "invalid choice: 'repotr'", "choose from"),
    ("run", 2, "give a command", "as in: otel-torch run -- python train.py"),
    ("run -- pyhton train.py", 127, "cannot run pyhton", "check its spelling"),
    ("run -- train.py", 127, "cannot run train.py: no such command", "put `python` before it"),
    ("run -- 'python train.py --lr 1'", 127, "cannot run python train.py", "without quotes"),
    ("run -- ./damaged.jsonl", 126, "Permission denied", "give an executable program"),
    ("run -- true", 0, "nothing was traced", "doctor"),
    ("run --endpoint localhost:port -- true", 2, "--endpoint", "accepts"),
    ("report absent", 1, "absent: No such file", TRACES),
    ("report ~nobody-at-all/traces", 1, "No such file", TRACES),
    ("report empty", 1, "empty: no trace files", TRACES),
    ("report traces --run typo", 1, RUNS, "choose one"),
    ("report traces --steps 900:", 1, "no step in the range", "widen it"),
    ("report damaged.jsonl", 1, "line 1: not JSON", "copy it again"),
    ("report damaged.parquet", 1, "damaged Parquet", "write it again"),
    ("report {closed}", 1, "Connection refused", QUERY_API),
    ("report {otlp}", 1, "HTTP 501", QUERY_API),
    ("report http://127.0.0.1:port", 1, "not a valid URL", "write it as in"),
    ("report --html traces", 2, "--html", "a file to write to, and 'traces' is a directory"),
    ("report traces --html absent/page.html", 2, "--html", "a directory that exists"),
    ("report traces --html ~nobody-at-all/page.html", 2, "--html", "a directory that exists"),
    ("report traces --html dangling", 1, "dangling: cannot be written", "choose another place"),
    ("report traces --csv dangling", 1, "dangling: cannot be written", "choose another place"),
    ("compare traces absent", 1, "absent: No such file", TRACES),
    ("compare empty traces", 1, "empty: no trace files", TRACES),
    ("compare traces traces --run-b typo", 1, RUNS, "choose one"),
    ("compare traces traces --steps 3:5", 1, "a comparison needs", "run it for longer"),
    ("compare traces damaged.jsonl", 1, "line 1: not JSON", "copy it again"),
    ("compare {closed} traces", 1, "Connection refused", QUERY_API),
    ("watch http://127.0.0.1:port", 1, "not a valid URL", "write it as in"),
    ("send traces", 2, "otel-torch send", "give --endpoint"),
    ("send absent --endpoint {otlp}", 1, "absent: No such file", TRACES),
    ("send ~nobody-at-all --endpoint {otlp}", 1, "No such file", TRACES),
    ("send empty --endpoint {otlp}", 1, "empty: no trace files", TRACES),
    ("send damaged.jsonl --endpoint {otlp}", 1, "line 1: not JSON", "copy it again"),
    ("send traces --endpoint {closed}", 1, "cannot deliver to", "check that --endpoint"),
    ("doctor --clock host --endpoint {closed}", 1, "cannot deliver to", "check that a backend runs"),
    ("doctor --clock host --directory damaged.jsonl/traces", 1, "cannot write to", "set --directory"),
]


@pytest.fixture(scope="module")
def addresses():
    with OtlpServer() as server:
        yield {"otlp": server.endpoint, "closed": f"http://127.0.0.1:{free_port()}"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    Job(steps=20).write(tmp_path / "traces")
    Job(steps=20, finishes=True).write(tmp_path / "over")
    (tmp_path / "empty").mkdir()
    (tmp_path / "damaged.jsonl").write_text("step 3: loss 0.25\n")
    (tmp_path / "damaged.parquet").write_bytes(b"PAR1 and no more")
    (tmp_path / "dangling").symlink_to("absent/file")  # not even root can write there
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("line", "code", "cause", "advice"), MISTAKES, ids=[each[0] for each in MISTAKES])
def test_error_names_its_cause_and_then_the_next_step(folder, addresses, capsys, line, code, cause, advice):
    try:
        ended_with = main(shlex.split(line.format(**addresses)))
    except SystemExit as refusal:
        ended_with = refusal.code
    said = "".join(capsys.readouterr())
    assert ended_with == code, said
    assert advice in said.partition(cause)[2], said


@pytest.mark.parametrize(
    ("line", "cause", "advice"),
    [
        ("absent", "waiting for a job in absent", "check that it sends its traces there"),
        ("exp@2/traces", "waiting for a job in exp@2/traces", "check that it sends its traces there"),
        ("over", "this run is over", "--follow"),
        ("traces --run typo", "waiting for the run 'typo'", "check --run"),
        ("{closed}", "Connection refused", QUERY_API),
    ],
)
def test_watch_says_what_to_check_while_it_waits(folder, addresses, capsys, monkeypatch, line, cause, advice):
    def press_ctrl_c(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(
        "otel_torch._cli.watch.time", SimpleNamespace(**{**vars(time), "sleep": press_ctrl_c})
    )
    assert main(["watch", *line.format(**addresses).split()]) == 130
    assert advice in "".join(capsys.readouterr()).partition(cause)[2]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_output_to_a_full_disk_is_one_line(folder, jobs):
    line = f"{sys.executable} -m otel_torch report {folder / 'traces'} > /dev/full"
    last = jobs.command("bash", "-c", line, expect=1).stderr.splitlines()[-1]
    assert last == "otel-torch: cannot write the output: No space left on device; send it to another place"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("report traces", "reading file 2 of 2"),
        ("compare traces traces", "reading file 2 of 2"),
        ("send traces --endpoint {otlp}", "sending file 2 of 2"),
    ],
)
def test_long_work_shows_progress_and_short_work_does_not(
    folder, addresses, capsys, monkeypatch, line, words
):
    for seconds_a_call in (0, 100):
        clock = SimpleNamespace(monotonic=itertools.count(step=seconds_a_call).__next__)
        monkeypatch.setattr("otel_torch._cli.progress.time", clock)
        assert main(line.format(**addresses).split()) == 0
        assert (words in capsys.readouterr().err) == bool(seconds_a_call)
