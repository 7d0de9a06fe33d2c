"""The simulator must be able to show the faults that the other tests rule out."""

import pytest

from tests import simcuda

pytestmark = pytest.mark.simulator


def test_it_punishes_what_cuda_punishes(jobs):
    script = """
        import os, threading, torch
        from tests.simcuda import controls

        def on_a_thread(call):
            def attempt():
                try:
                    call()
                except RuntimeError:
                    pass
            thread = threading.Thread(target=attempt)
            thread.start()
            thread.join()

        torch.cuda.set_device(1)
        event = torch.cuda.Event()
        event.record()
        event.synchronize()
        assert controls.state.host_syncs == 1

        assert list(controls.contexts()) == [1]
        on_a_thread(event.query)
        assert list(controls.contexts()) == [0, 1]

        if os.fork() == 0:
            on_a_thread(event.query)
            os._exit(controls.state.calls_after_fork)
        assert os.waitstatus_to_exitcode(os.wait()[1]) > 0

        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            controls.kernel(1000)
            on_a_thread(event.query)
    """
    job = jobs.run(script, env=simcuda.preload(), expect=None)
    assert "previous error during capture" in job.stderr


def test_the_real_nccl_process_group_runs_every_collective(jobs):
    script = """
        import json, torch, torch.distributed as dist
        from tests.simcuda import controls

        device = torch.device("cuda", 0)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2, device_id=device)
        pair = dist.new_group([0, 1])
        one, two = torch.ones(4, device=device), torch.ones(8, device=device)
        exchange = [dist.P2POp(dist.isend, one, 1), dist.P2POp(dist.irecv, two, 1)]
        calls = {
            "all_reduce": lambda: dist.all_reduce(one),
            "split": lambda: dist.all_reduce(one, group=pair),
            "broadcast": lambda: dist.broadcast(one, 0),
            "reduce": lambda: dist.reduce(one, 0),
            "all_gather": lambda: dist.all_gather_into_tensor(two, one),
            "reduce_scatter": lambda: dist.reduce_scatter_tensor(one, two),
            "all_to_all": lambda: dist.all_to_all_single(two, two.clone()),
            "gather": lambda: dist.gather(one, list(two.chunk(2))),
            "scatter": lambda: dist.scatter(one, list(two.chunk(2))),
            "send": lambda: dist.send(one, 1),
            "recv": lambda: dist.recv(one, 1),
            "batch": lambda: [work.wait() for work in dist.batch_isend_irecv(exchange)],
        }
        second = controls.state.collective_ns = 10**9
        controls.kernel(60 * second)
        took = {}
        for name, call in calls.items():
            before = controls.next_start()
            call()
            took[name] = round((controls.next_start() - before) / second)
        controls.skip(100 * second)
        dist.destroy_process_group()
        print(json.dumps(took))
    """
    took = jobs.run(script, env=simcuda.preload()).result
    assert took == dict.fromkeys(took, 1)
