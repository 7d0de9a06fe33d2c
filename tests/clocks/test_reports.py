"""From a job on the simulator to the report's verdict."""

import json

import pytest

from tests import simcuda

pytestmark = pytest.mark.simulator

REPORT = """
    import sys
    from otel_torch._cli.main import main

    sys.exit(main(["report", "traces", *sys.argv[1:]]))
"""

# The forward's kernel takes the time. The host waits for it in the next fetch, which copies to the device.
COPIES_IN_ITS_LOADER = """
    import sys, torch, otel_torch
    from tests.simcuda import controls

    class Model(torch.nn.Linear):
        def forward(self, x):
            controls.kernel(50_000_000)
            return super().forward(x)

    if sys.argv[1] == "rocm":
        controls.pretend_rocm()
    model = Model(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    otel_torch.configure(clock="host" if sys.argv[1] == "host" else "auto")
    otel_torch.instrument()
    for x in torch.utils.data.DataLoader(torch.ones(25, 4), collate_fn=lambda rows: torch.stack(rows).cuda()):
        model(x).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("platform", ["cuda", "rocm", "host"])
def test_waiting_for_the_device_in_a_fetch_is_not_called_input_bound(jobs, on_simulator, platform):
    """The last case shows what the host's times look like when nothing says that a device is in use."""
    on_simulator(COPIES_IN_ITS_LOADER, platform)

    text = jobs.run(REPORT).stdout
    assert ("input-bound" in text.lower()) == (platform == "host")
    assert ("accelerator" in text) == (platform == "rocm")


# The network dies in step 5. Each host then runs on until it next reads its loss.
HANG = """
    import os, sys, threading, torch, torch.distributed as dist, otel_torch
    from tests.simcuda import controls
    from tests.support.processes import wait_until
    from tests.support.traces import read_directory

    def exit_once_all_have_stalled():
        wait_until(lambda: len({s["torch.rank"] for s in read_directory("traces").of_kind("stall")}) == 3)
        os._exit(0)

    rank = int(os.environ["RANK"])
    torch.cuda.set_device(0)
    model = torch.nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.ones(4, device="cuda")
    model(x).sum().backward()
    dist.init_process_group("nccl", device_id=x.device)
    otel_torch.configure(directory="traces", run_id="hang", stall_timeout=2)
    otel_torch.instrument(skip=["gc"])
    for step in range(9):
        if step == 5:
            assert otel_torch.flush(60)
            controls.state.collective_ns = 10**17
            controls.state.context_lock = str(rank) in sys.argv[1]
            threading.Thread(target=exit_once_all_have_stalled).start()
        loss = model(x).sum()
        loss.backward()
        dist.all_reduce(model.weight.grad, async_op=True).wait()
        optimizer.step()
        if step == (6 if rank == 0 else 8):
            loss.item()
"""


@pytest.mark.parametrize("ranks_whose_queries_block", ["none", "0", "012"])
def test_no_rank_is_blamed_for_how_far_its_host_ran_ahead(jobs, ranks_whose_queries_block):
    jobs.ranks(3, HANG, ranks_whose_queries_block, env=simcuda.preload())

    findings = json.loads(jobs.run(REPORT, "--json").stdout)["findings"]
    (hang,) = [finding for finding in findings if finding["kind"] == "hang"]
    assert (hang["ranks"], hang["details"]["waiting_ranks"]) == ([], [0, 1, 2])
