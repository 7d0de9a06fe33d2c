"""Hangs of the real NCCL process group on the simulator, where each host runs ahead of its device."""

import pytest

from tests import simcuda
from tests.support.processes import wait_until
from tests.support.traces import read_directory

pytestmark = pytest.mark.simulator

# The simulator's ranks exchange nothing, so each is told which of its calls never completes.
SCRIPT = """
    import os, sys, torch, torch.distributed as dist, otel_torch
    from tests.simcuda import controls

    rank, fault = int(os.environ["RANK"]), sys.argv[1]
    model, x = torch.nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(x).sum().backward()
    otel_torch.configure(directory="traces", run_id="hang", print_summary=False, stall_timeout=1)
    otel_torch.instrument(skip=["gc"])
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    dist.all_reduce(x)
    for step in range(8):
        loss = model(x).sum()
        loss.backward()
        if step == 4:
            controls.state.collective_ns = 10**17
        if (fault, rank, step) != ("skip", 1, 4):
            dist.all_reduce(x)
        optimizer.step()
        if rank == 0 and step == 5:
            break
    torch.cuda.synchronize()
"""


def hang_of(jobs, report, fault):
    jobs.start_ranks(2, SCRIPT, fault, env=simcuda.preload())

    def stalled():
        stalls = read_directory(jobs.directory).of_kind("stall")
        return {stall["torch.rank"] for stall in stalls if "synchronize" in stall["code.stacktrace"]}

    wait_until(lambda: stalled() == {0, 1})
    (hang,) = [each for each in report(jobs.directory / "traces")["findings"] if each["kind"] == "hang"]
    return hang


def test_skipped_call_is_found_though_the_next_has_its_op_and_number(jobs, report):
    hang = hang_of(jobs, report, "skip")
    assert (hang["details"]["divergence"], hang["ranks"], hang["steps"]) == ("skipped_collective", [1], [4])
    sides = [
        (side["call"]["op"], side["call"]["sequence"], side["step"]) for side in hang["details"]["sides"]
    ]
    assert sides == [("all_reduce", 5, 5), ("all_reduce", 5, 4)]


def test_call_that_all_entered_blames_no_rank_however_far_each_host_ran(jobs, report):
    hang = hang_of(jobs, report, "network")
    assert (hang["details"]["how"], hang["ranks"], hang["steps"]) == ("all_entered", [], [4])
    assert hang["details"]["waiting_in"]["sequence"] == 5
