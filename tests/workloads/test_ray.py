"""Ray listens on all of a machine's addresses, so it runs in a network namespace that has only loopback."""

import os
import tempfile

import otel_torch
from tests.integrations.support import outline
from tests.support.manual import example
from tests.support.traces import read_directory
from tests.workloads.support import EXAMPLES, MARKS, names_in

pytestmark = MARKS

# Rank 1 fails once, in its third step, while rank 0 waits for it. Ray kills both, and starts them again.
RESTARTING = """
import os
import ray.train.torch
import torch

def train(config):
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, batch in enumerate(torch.utils.data.DataLoader(torch.ones(4, 8))):
        loss = model(batch).sum()
        if (torch.distributed.get_rank(), number) == (1, 2) and not os.path.exists(config["mark"]):
            open(config["mark"], "w").close()
            raise ValueError("a bad batch")
        loss.backward()
        optimizer.step()

ray.train.torch.TorchTrainer(
    train,
    train_loop_config={"mark": os.path.abspath("has failed")},
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(
        storage_path=os.path.abspath("results"), failure_config=ray.train.FailureConfig(max_failures=1)
    ),
).fit()
"""


def isolated(jobs, script):
    """With process ids of its own too, so that all of Ray's processes end with the script."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *as_root, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        command = (*unshare, "sh", "-ec", f"ip link set lo up; {script}")
        env = {"RAY_TMPDIR": folder, "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": 0.5}
        return jobs.start_command(*command, env=env).wait(timeout=600)


def test_the_example_is_one_input_bound_run_that_finished(jobs):
    job = isolated(jobs, f"otel-torch run -- python {EXAMPLES / 'ray_train.py'}")
    (run,) = (jobs.directory / "traces").iterdir()
    spans = read_directory(run)
    for rank in (0, 1):
        assert outline(spans, rank) == [f"{step}: d F B O" for step in range(12)]
    assert [len(step.children) for step in spans.of_kind("step")] == [2] * 12
    assert {span["torch.world_size"] for span in spans.of_kind("rank")} == {2}
    assert (job.stdout + job.stderr).count("otel-torch, rank 0") == 1

    report = otel_torch.load(run).report
    assert report["state"] == "finished"
    assert report["findings"][0]["kind"] == "input_bound"
    assert "straggler" not in [finding["kind"] for finding in report["findings"]]
    assert report["throughput"]["samples_per_s"] > 0


def test_the_guides_way_onto_a_running_cluster_where_a_worker_fails(jobs):
    connecting = example("guides/frameworks.md", "Ray")
    connecting = connecting.replace("/mnt/shared/traces", str(jobs.directory / "traces"))
    script = jobs.write(connecting + RESTARTING)
    head = "--num-cpus 2 --include-dashboard false --disable-usage-stats --object-store-memory 200000000"
    isolated(jobs, f"ray start --head {head}; python {script}")

    (run,) = (jobs.directory / "traces").iterdir()
    report = otel_torch.load(run).report
    assert [(each["world_size"], each["last_step"]) for each in report["attempts"]] == [(2, 2), (2, 3)]
    assert report["state"] == "finished"
    ranks = read_directory(run).of_kind("rank")
    (failed,) = (span for span in ranks if "a bad batch" in (span.error or ""))
    assert (failed["torch.rank"], failed["torch.step"]) == (1, 2)
    first = [span for span in ranks if span["torch.run.attempt"] == failed["torch.run.attempt"]]
    updated = [(span["torch.rank"], span["torch.step"]) for span in first if "optimizer" in names_in(span)]
    assert sorted(updated) == [(0, 0), (0, 1), (1, 0), (1, 1)]
