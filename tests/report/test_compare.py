"""`otel-torch compare` on simulated runs."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from otel_torch._cli.main import main
from otel_torch._report.analysis.intervals import batch_mean, change_between
from tests.report.checks import about
from tests.report.otlp import attributes, write_lines
from tests.report.synthetic import Delay, Job

JOB = Job(ranks=4, steps=62)
EVERYONE = range(4)


@pytest.fixture
def compare(tmp_path, capsys):
    """Gives the JSON, with the exit code, the text and stderr beside its fields."""

    def source(name, job):
        if not isinstance(job, Job):
            return job
        return replace(job, run_id=name).write(Path(tempfile.mkdtemp(dir=tmp_path))) / name

    def run(a, b, *flags):
        words = ["compare", *map(str, (source("a", a), source("b", b), *flags))]
        code, (text, stderr) = main(words), capsys.readouterr()
        main([*words, "--json"])
        return {**json.loads(capsys.readouterr().out or "{}"), "exit": code, "text": text, "stderr": stderr}

    return run


def kinds(findings):
    return [(finding["kind"], finding["ranks"]) for finding in findings]


def test_equal_runs_are_not_distinguishable_whatever_their_warm_up_and_one_hiccup(compare):
    hiccups = [Delay("forward", 20_000, EVERYONE, [0, 1]), Delay("data", 5000, [1], [30])]
    result = compare(JOB, replace(JOB, seed=1, delays=hiccups), "--fail-above", "0")
    assert (result["result"], result["phase"], result["exit"]) == ("not_distinguishable", None, 0)
    assert -0.04 < result["interval"][0] < 0 < result["interval"][1] < 0.04
    assert result["text"].startswith("B is not distinguishable from A (")


def test_slower_run_is_told_with_its_size_interval_and_phase(compare):
    slow = replace(JOB, delays=[Delay("backward", 20, EVERYONE)])
    truth = 20 / (replace(JOB, steps=600).duration_ms() / 600)
    result = compare(JOB, slow, "--fail-above", "10%")
    assert (result["result"], result["phase"], result["exit"]) == ("slower", "backward", 3)
    assert result["interval"][0] < truth < result["interval"][1]
    assert result["phases"]["backward"]["change_ms"] == about(20)
    first = result["text"].splitlines()[0]
    assert first.startswith(
        f"B is slower than A, and takes {result['step_change']:.1%} more time (99% interval "
    )
    assert first.endswith("Most of the change is in backward.")

    assert compare(JOB, slow, "--fail-above", 100 * result["step_change"] - 0.1)["exit"] == 0
    assert compare(JOB, slow)["exit"] == 0
    back = compare(slow, JOB, "--fail-above", "0")
    assert (back["result"], back["phase"], back["exit"]) == ("faster", "backward", 0)


def test_one_slow_rank_gives_its_own_phase_and_findings_come_and_go(compare):
    before = replace(JOB, ranks=16, delays=[Delay("optimizer", 15, [1])])
    result = compare(before, replace(before, delays=[Delay("data", 60, [2])]))
    assert (result["phase"], result["phases"]["data"]["change_ms"]) == ("data", about(60))
    assert kinds(result["findings_came"]) == [("straggler", [2])]
    assert kinds(result["findings_went"]) == [("straggler", [1])]
    assert compare(before, replace(before, seed=1))["findings_came"] == []


@pytest.mark.parametrize("sample_every", [1, 7])
def test_delay_in_every_tenth_step_counts_in_full(compare, sample_every):
    job = replace(JOB, steps=202, sample_every=sample_every, totals=True)
    result = compare(
        replace(JOB, steps=202), replace(job, delays=[Delay("data", 200, [1], range(5, 202, 10))])
    )
    assert (result["result"], result["b"]["step_ms"] - result["a"]["step_ms"]) == ("slower", about(20))


def test_more_ranks_are_judged_by_throughput(compare):
    result = compare(JOB, replace(JOB, ranks=8, step_ms=125), "--fail-above", "5")
    assert (result["step_change"], result["throughput_change"]) == (about(0.25), about(0.6))
    assert (result["result"], result["work_differs"], result["exit"]) == ("faster", True, 0)
    assert "throughput" in result["verdict"]
    assert "differ in ranks (8 against 4)" in result["verdict"]
    assert compare(JOB, replace(JOB, ranks=2), "--fail-above", "5")["exit"] == 3


def test_setup_and_a_failure_are_told_also_from_parquet(compare, tmp_path, capsys):
    def write(name, resource, **changes):
        documents = replace(JOB, run_id=name, **changes).all_documents()
        for document in documents:
            document["resourceSpans"][0]["resource"]["attributes"] += attributes(resource)
        return write_lines(tmp_path / f"{name}.jsonl", documents)

    a = write("a", {"torch.version": "2.8.0", "process.pid": 1, "commit": "same"})
    b = write("b", {"torch.version": "2.9\x1b[2J", "process.pid": 2, "commit": "same"}, hang=(1, 50, "data"))
    main(["report", str(a), "--parquet", str(tmp_path / "a.parquet")])
    capsys.readouterr()
    result = compare(tmp_path / "a.parquet", b)
    assert result["setup"] == {"torch.version": {"a": "2.8.0", "b": "2.9\x1b[2J"}}
    assert result["verdict"].endswith("B is stuck.")
    assert "2.9\\x1b[2J" in result["text"]


def test_real_runs_give_their_setup_throughput_memory_and_the_line_that_grew(compare, jobs, tmp_path):
    script = """
        import sys, time, torch, otel_torch
        otel_torch.configure(directory="traces", run_id=sys.argv[1])
        otel_torch.instrument()
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        size = int(sys.argv[1])

        def log_images():
            time.sleep(0.2 * (size == 8))

        for batch in torch.utils.data.DataLoader(torch.ones(12 * size, 2), size):
            model(batch).sum().backward()
            time.sleep(0.05)
            log_images()
            optimizer.step()
            otel_torch.record({"tokens": 100 * size})
    """
    jobs.run(script, 4)
    jobs.run(script, 8, env={"NCCL_ALGO": "Tree", "NCCL_SECRET": "x"})
    traces = jobs.directory / "traces"
    result = compare(traces, traces, "--run-a", 4, "--run-b", 8)
    assert {key: pair for key, pair in result["setup"].items() if key != "service.name"} == {
        "batch size": {"a": 4, "b": 8},
        "process.environment_variable.NCCL_ALGO": {"a": None, "b": "Tree"},
    }
    rates = result["throughput"]
    assert rates["samples_per_s"]["b"] == pytest.approx(8 * rates["steps_per_s"]["b"])
    assert rates["tokens_per_s"]["a"] == pytest.approx(400 * rates["steps_per_s"]["a"])
    assert "tokens a second" in result["verdict"]
    assert min(result["memory_bytes"]["host"].values()) > 10**6
    assert (result["code"][0]["function"], result["code"][0]["line"]) == ("log_images", 10)
    assert ".py:10 in log_images" in result["text"]
    assert "torch.version" in compare(JOB, traces)["setup"]
    assert "the same run" in compare(traces, traces)["stderr"]


def test_run_that_cannot_be_compared_fails_the_check(compare, tmp_path):
    result = compare(JOB, replace(JOB, steps=2), "--fail-above", "5")
    assert (result["exit"], "has 1 step after warm-up" in result["stderr"]) == (1, True)
    assert compare(JOB, tmp_path / "missing")["exit"] == 1
    with pytest.raises(SystemExit, match="2"):
        compare(JOB, JOB, "--fail-above", "nan")


def test_run_that_stopped_fails_the_check_however_fast_its_steps_were(compare):
    stuck = replace(JOB, hang=(1, 50, "data"))
    assert compare(JOB, stuck, "--fail-above", "50")["exit"] == 3
    assert compare(JOB, stuck)["exit"] == compare(stuck, JOB, "--fail-above", "50")["exit"] == 0


def test_steps_that_are_slow_together_give_few_false_alarms():
    """Taken as independent, these would differ in half of the pairs."""
    random, alarms = np.random.default_rng(0), 0
    for _ in range(300):
        noise = [np.convolve(random.normal(size=350), 0.9 ** np.arange(51), "valid") for _ in "ab"]
        change = change_between(*(batch_mean(1e8 * (1 + 0.02 * each), np.ones(300)) for each in noise))
        alarms += change.low > 0 or change.high < 0
    assert alarms <= 6
