"""Faults injected into real gloo jobs.

The machine's load is real noise, so delays are long, and costs are compared with the time really slept.
"""

import json
from pathlib import Path

import pytest

from tests.report.checks import about, found, note
from tests.support.processes import ROOT, Jobs, free_port, wait_until

TRAIN = Path(__file__).with_name("train.py")
PHASES = ("data", "forward", "backward", "optimizer", "other")
BLAME = ("straggler", "hang")


def scenarios(ranks):
    def steady(phase, rank, steps=14):
        return [phase, 150, dict.fromkeys(range(steps), rank)]

    tenth = ["forward", 600, dict.fromkeys(range(0, 40, 10), 1)]
    return {
        **{phase: {"steps": 14, "delays": [steady(phase, n % ranks)]} for n, phase in enumerate(PHASES)},
        "tenth": {"steps": 40, "delays": [tenth]},
        "moving": {"steps": 18, "delays": [["backward", 200, {step: step % ranks for step in range(18)}]]},
        "two": {"steps": 14, "delays": [steady("data", 0), ["optimizer", 300, dict.fromkeys(range(14), 1)]]},
        "nothing": {"steps": 30},
        "evaluates": {"steps": 20, "evaluate_every": 5},
    }


class Trained:
    def __init__(self, directory, style, ranks):
        self.traces, self.ranks, self.scenarios = directory / "traces", ranks, scenarios(ranks)
        jobs = Jobs(directory)
        try:
            argument = json.dumps({name: {**rest, "style": style} for name, rest in self.scenarios.items()})
            self.injected = [
                rank.wait(timeout=280).result for rank in jobs.start_ranks(ranks, TRAIN, argument)
            ]
        finally:
            jobs.close()

    def cost(self, name, phase):
        total = sum(sum(rank[name].get(phase, {}).values()) for rank in self.injected)
        return total / self.scenarios[name]["steps"]


@pytest.fixture(scope="module", params=[("ddp", 2), ("ddp", 3), ("fsdp", 2), ("fsdp", 3)], ids=str)
def trained(request, tmp_path_factory):
    return Trained(tmp_path_factory.mktemp("trained"), *request.param)


def test_each_fault_is_found_with_its_cost_and_steps(report, trained):
    for name, scenario in trained.scenarios.items():
        result = report(trained.traces, "--run", name)
        findings = {finding["phase"]: finding for finding in result["findings"] if finding["kind"] in BLAME}
        delays = scenario.get("delays", [])
        expected = [("straggler", sorted(set(ranks.values())), phase) for phase, _, ranks in delays]
        assert sorted(found(result, *BLAME)) == sorted(expected), (name, result["verdict"])
        assert (result["steps"], result["ranks"]) == (scenario["steps"], [*range(trained.ranks)])
        # Delays on different ranks overlap, so the job loses only the longest.
        lost = max((trained.cost(name, phase) for phase, _, _ in delays), default=0)
        assert sum(finding["cost_ms_per_step"] for finding in findings.values()) == about(lost), name
        for phase, _, ranks in delays:
            # Warm-up may hide a delay.
            assert set(ranks) - {0, 1} <= set(findings[phase]["steps"]) <= set(ranks), name
    pauses = {f["details"]["cause"]: f["ranks"] for f in result["findings"] if f["kind"] == "pause"}
    assert pauses["evaluation"] == pauses["checkpoint"] == [0]


def test_sampled_job_counts_its_slow_steps_once(report, jobs):
    delay = ["data", 700, dict.fromkeys(range(13, 60, 10), 1)]
    scenario = {
        "style": "ddp",
        "steps": 60,
        "delays": [delay],
        "settings": {"sample_every": 4, "ranks_per_trace": 1},
    }
    _, slow = jobs.ranks(2, TRAIN, json.dumps({"sampled": scenario}))
    result = report(jobs.directory / "traces")
    assert found(result, *BLAME) == [("straggler", [1], "data")]
    assert result["findings"][0]["cost_ms_per_step"] == about(
        sum(slow.result["sampled"]["data"].values()) / 60
    )
    assert result["step_ms"] < 350
    assert "one step in 4" in note(result, "sampled")


def test_loop_that_logs_in_every_sampled_step_is_not_taken_for_a_slow_one(report, jobs):
    script = """
        import json, time, torch, otel_torch

        otel_torch.configure(directory="traces", sample_every=10, print_summary=False)
        otel_torch.instrument(skip=["gc"])
        model, logging = torch.nn.Linear(4, 1), []
        model.register_forward_hook(lambda *_: time.sleep(0.02))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        began = time.monotonic()
        for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(57, 4))):
            model(batch).sum().backward()
            optimizer.step()
            if step % 10 == 0:
                with otel_torch.span("log_metrics"):
                    before = time.monotonic()
                    time.sleep(0.3)
                    logging.append(time.monotonic() - before)
        print(json.dumps({"loop": 1000 * (time.monotonic() - began), "logging": 1000 * sum(logging)}))
    """
    took = jobs.run(script).result
    result = report(jobs.directory / "traces")
    assert result["steps"] < result["steps_run"] == 57
    assert result["step_ms"] < 150
    assert sum(result["wall_time_ms"].values()) == about(took["loop"])
    phases = result["by_rank"][0]["phases_ms"]
    assert phases["forward"] >= 20
    # The tables leave out warm-up, and so the first of six logs.
    assert phases["log_metrics"] == about(took["logging"] * 5 / 6 / 56)
    (finding,) = [each for each in result["findings"] if each["phase"] == "log_metrics"]
    assert (finding["kind"], finding["cost_ms_per_step"]) == ("slow_steps", about(took["logging"] / 57))


def start(jobs, ranks, **scenario):
    scenario = {"steps": 8, "settings": {"stall_timeout": 1}, **scenario}
    return jobs.start_ranks(ranks, TRAIN, json.dumps({"stalled": scenario}))


@pytest.mark.parametrize(
    ("style", "ranks", "how", "phase", "place"),
    [
        ("ddp", 3, "data", "data", "in wait_for_ever"),
        ("fsdp", 2, "data", "data", "in wait_for_ever"),
        ("ddp", 2, "skip", "backward", "skipped a collective"),
        ("fsdp", 3, "skip", "forward", "skipped a collective"),
    ],
)
def test_hang_is_found_while_it_lasts_and_after_a_kill(command, jobs, style, ranks, how, phase, place):
    processes = start(jobs, ranks, style=style, hang=[how, 1, 4])

    def hang():
        """Under load a rank may stall for a moment anywhere, and each reports in its own time."""
        findings = json.loads(command(jobs.directory / "traces", "--json").stdout or "{}").get("findings", [])
        hangs = [finding for finding in findings if finding["kind"] == "hang" and finding["steps"] >= [4]]
        heard = [
            hang for hang in hangs if hang["details"]["stack"] and "reported no stall" not in hang["message"]
        ]
        return [hang for hang in heard if len(hang["details"]["waiting_ranks"]) == ranks - 1]

    (live,) = wait_until(hang, 60)
    for process in processes:
        process.kill()
    for process in processes:
        process.wait(expect=None)
    for finding in (live, *hang()):
        assert (finding["ranks"], finding["phase"], finding["cost_ms_per_step"]) == ([1], phase, None)
        assert place in finding["message"]
        assert "train.py:" in finding["message"]
    assert hang()


def test_stall_that_recovers_is_a_pause(report, jobs):
    processes = start(jobs, 2, style="ddp", delays=[["data", 4000, {5: 1}]])
    took = [process.wait().result for process in processes][1]["stalled"]["data"]["5"]
    result = report(jobs.directory / "traces")
    assert (found(result)[0], found(result, *BLAME)) == (("pause", [1], "data"), [])
    assert result["findings"][0]["cost_ms_per_step"] == about(took / 8)


def test_nested_rpc_by_call_path(command, report, jobs):
    env = {"OTEL_TORCH_DIRECTORY": "traces", "MASTER_PORT": free_port()}
    jobs.run(ROOT / "examples" / "nested_rpc.py", "--start-method", "fork", env=env)
    rows = report(jobs.directory / "traces")["rpc"]
    outer = "rpc_async#slow_async_add(worker1 -> worker2)"
    inner = f"{outer}#remote_op: rpc_async#slow_add(worker2 -> worker3)"
    paths = [(outer, 1), (outer, 2), (inner, 2), (inner, 3), (f"{inner}#remote_op: aten::add", 3)]
    assert [(row["name"], row["node_id"], row["calls"]) for row in rows] == [(*path, 1) for path in paths]
    assert all(row["total_ms"] == row["mean_ms"] >= 1000 for row in rows[:4])
    # The second of sleep is nobody's own time but the innermost function's.
    assert rows[3]["self_ms"] >= 1000
    assert sum(row["self_ms"] for row in rows) == about(rows[0]["total_ms"])
    assert "Node ID  call path" in command(jobs.directory / "traces").stdout
