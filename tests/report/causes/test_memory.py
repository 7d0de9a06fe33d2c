"""Memory that grows, and what a crash says of memory."""

import math
import random
import signal

import pytest

from tests.report.checks import about, found
from tests.report.synthetic import Job

MIB, GIB = 2**20, 2**30
HELD = {"host": "torch.memory.host_bytes", "device": "torch.memory.allocated_bytes"}


def holding(mebibytes, memory="host"):
    """200 steps of about 0.1 s, in which rank 1 holds `mebibytes(step)` and rank 0 stays level."""

    def values(rank, step):
        size = int((mebibytes(step) if rank else 1000) * MIB)
        limits = {
            "host_limit_bytes": 16 * GIB,
            "host_free_bytes": 15 * GIB - size,
            "device_limit_bytes": 16 * GIB,
        }
        return {HELD[memory]: size, **{f"torch.memory.{name}": value for name, value in limits.items()}}

    return Job(steps=200, values=values)


@pytest.mark.parametrize(("memory", "room"), [("host", 15 * 1024), ("device", 16 * 1024)])
def test_growth_has_its_rank_its_rate_and_the_time_left(simulated, memory, room):
    result = simulated(holding(lambda step: 1000 + 10 * step, memory))
    (finding,) = result["findings"]
    details = finding["details"]
    assert (finding["kind"], finding["ranks"], details["memory"]) == ("memory_growth", [1], memory)
    assert details["bytes_per_step"] == about(10 * MIB)
    assert details["runs_out_in_s"] == about((room - 3000) / 10 * result["step_ms"] / 1000)
    assert finding["advice"] in finding["message"]


GROWING = {
    "after warm-up": lambda step: min(step * 200, 2000) + 100 + 3 * step,
    "late": lambda step: 1000 + 20 * max(0, step - 150),
    "in stairs": lambda step: 1000 + 100 * (step // 15),
    "under noise": lambda step: 1000 + 5 * step + random.Random(step).uniform(0, 100),
    "under a sawtooth": lambda step: 1000 + 5 * step + 10 * (step % 20),
}
LEVEL = {
    "warm-up": lambda step: 500 + min(step, 30) * 100,
    "a cache that fills": lambda step: 500 + min(step, 140) * 20,
    "a cache that levels off": lambda step: 4000 - 3000 * math.exp(-step / 50),
    "one jump": lambda step: 1000 + 2000 * (step > 150),
    "given back each epoch": lambda step: 1000 + 30 * (step % 50),
    "noise": lambda step: random.Random(step).uniform(1000, 2000),
    "a trickle": lambda step: 1000 + step / 20,
}


@pytest.mark.parametrize("shape", [*GROWING, *LEVEL])
def test_only_a_steady_rise_is_growth(simulated, shape):
    result = simulated(holding({**GROWING, **LEVEL}[shape]))
    assert found(result) == [("memory_growth", [1], "other")] * (shape in GROWING)


LEAK = """
    import os, signal, sys, time, torch, otel_torch
    from otel_torch._monitors.host import Host

    kept, ending = [], sys.argv[1]

    class Data(torch.utils.data.Dataset):
        def __getitem__(self, index):
            kept.append(torch.ones(2**20))
            return torch.ones(4)

    if ending == "near_limit":
        Host.free_memory = lambda host: 2**20  # a test cannot set a cgroup's limit
    otel_torch.configure(directory="traces")
    otel_torch.instrument()
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for batch in torch.utils.data.DataLoader(Data(), sampler=range(60), num_workers=int(ending == "worker")):
        model(batch).sum().backward()
        time.sleep(0.05)
        optimizer.step()
    otel_torch.flush(60)
    if ending == "allocation":
        torch.empty(2**50, dtype=torch.uint8)
    elif ending == "near_limit":
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_real_jobs_that_leak(report, jobs):
    codes = {"worker": 0, "allocation": 1, "near_limit": -signal.SIGKILL}
    started = {ending: jobs.start(LEAK, ending, env={"OTEL_TORCH_RUN_ID": ending}) for ending in codes}
    findings = {}
    for ending, job in started.items():
        job.wait(codes[ending])
        findings[ending] = {
            f["kind"]: f for f in report(jobs.directory / "traces", "--run", ending)["findings"]
        }
        assert findings[ending]["memory_growth"]["details"]["bytes_per_step"] == pytest.approx(
            4 * MIB, rel=0.4
        )

    asked, killed = findings["allocation"]["crash"], findings["near_limit"]["crash"]
    assert asked["details"]["requested_bytes"] == 2**50
    assert asked["details"]["held_bytes"] > 200 * MIB
    assert "It asked for 1.0 PiB and held" in asked["message"]
    assert "had been growing" in asked["message"]
    assert "near its memory limit, with 1.0 MiB free" in killed["message"]
