"""Who a worker is, however it was started, and what is seen when one dies."""

import pytest

from tests import simcuda
from tests.hooks.rpc.workers import below, run_job
from tests.support.processes import free_port
from tests.support.traces import read_directory

START = """
    import os, sys, torch, otel_torch
    from torch import distributed as dist
    from torch.distributed import rpc
    from tests.hooks.rpc import workers

    def mark(name):
        with otel_torch.span(name):
            pass
"""


def identities(spans):
    return sorted((s["torch.rank"], s["torch.node.id"], s.resource["torch.world_size"]) for s in spans)


def test_instrument_may_come_after_init_rpc(jobs):
    script = """
    workers.join()
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    otel_torch.instrument()
    rpc.api._wait_all_workers()
    with otel_torch.span(f"from {rpc.get_worker_info().id}"):
        rpc.rpc_sync(1 - rpc.get_worker_info().id, mark, args=("served",))
    workers.leave()
    """
    job = run_job(jobs, 2, START + script)
    assert [below(job.spans, f"from {n}") for n in (0, 1)] == [f">mark(mark@{n}(served))" for n in (1, 0)]
    assert identities(job.spans.named("served")) == [(0, 0, 2), (1, 1, 2)]
    assert len(job.runs) == len({span.resource["torch.run.attempt"] for span in job.spans}) == 1


@pytest.mark.parametrize("world_size", [2, None], ids=["static", "dynamic"])
def test_spawned_workers_without_variables_are_one_run(jobs, world_size):
    script = f"""
    def work(rank, barrier):
        otel_torch.configure(directory="traces")
        mark("early")
        if rank == 1 and not {world_size}:
            barrier.wait()
        rpc.init_rpc(f"w{{rank}}", rank=rank, world_size={world_size})
        if rank == 0 and not {world_size}:
            barrier.wait()
        mark("late")
        barrier.wait()
        if rank == 0 and not {world_size}:
            barrier.wait()
        rpc.shutdown()
        if rank == 1 and not {world_size}:
            barrier.wait()

    barrier = torch.multiprocessing.get_context("fork").Barrier(2)
    torch.multiprocessing.start_processes(work, (barrier,), 2, start_method="fork")
    """
    jobs.run(START + script, env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()})
    (run,) = (jobs.directory / "traces").iterdir()
    for name in ("early", "late"):
        assert [found[:2] for found in identities(read_directory(run).named(name))] == [(0, 0), (1, 1)]


@pytest.mark.parametrize("first", ["group", "rpc"])
def test_trainers_in_a_process_group_share_steps_beside_a_server(jobs, first):
    script = """
    import time

    def join_group():
        if workers.rank():
            meeting = f"file://{os.getcwd()}/group"
            dist.init_process_group("gloo", meeting, rank=workers.rank() - 1, world_size=2)
            mark("in the group")
            otel_torch.flush(100)

    otel_torch.instrument()
    for join in (join_group, workers.join) if sys.argv[1] == "group" else (workers.join, join_group):
        join()
    if workers.rank():
        with otel_torch.step():
            rpc.rpc_sync("w0", mark, args=("served",))
        # CPython's fork can deadlock the child while one of RPC's threads is letting go of its Python state.
        time.sleep(0.5)
        loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: mark("loaded") or 0)
        list(loader)
    workers.leave()
    """
    job = run_job(jobs, 3, START + script, first)
    ranks = job.spans.of_kind("rank")
    assert identities(ranks) == identities(job.spans.named("loaded")) == [(1, 1, 3), (2, 2, 3)]
    assert identities(job.spans.named("served")) == [(0, 0, 3)] * 2
    assert job.spans.one("step").children == ranks
    assert len(job.runs) == len({span.resource["torch.run.attempt"] for span in job.spans}) == 1


def test_waiting_for_a_long_call_is_a_stall_only_in_a_step(jobs):
    script = """
    import time

    otel_torch.configure(stall_timeout=0.1 if workers.rank() == 0 else None)
    otel_torch.instrument()
    workers.join()
    if workers.rank() == 0:
        rpc.rpc_sync("w1", time.sleep, args=(1,))
        with otel_torch.step():
            recorded, call = otel_torch.stats()["recorded"], rpc.rpc_async("w1", time.sleep, args=(2,))
            while otel_torch.stats()["recorded"] == recorded:
                time.sleep(0.01)
            call.wait()
    workers.leave()
    """
    stalls = run_job(jobs, 2, START + script, env={"OTEL_TORCH_SKIP": "gc,setup"}).spans.of_kind("stall")
    assert {stall.attributes.get("torch.step") for stall in stalls} == {0}


def test_a_workers_death_marks_the_call_and_reaches_the_caller(jobs):
    script = """
    def die():
        os._exit(7)

    otel_torch.configure(directory="traces")
    otel_torch.instrument()
    workers.join()
    if workers.rank() == 1:
        import threading
        threading.Event().wait()
    try:
        rpc.rpc_sync("w1", die)
    except RuntimeError as error:
        print(error, flush=True)
    rpc.shutdown(graceful=False)
    """
    caller, callee = jobs.start_ranks(2, START + script)
    callee.wait(expect=7)
    caller.wait()
    assert caller.stdout.strip()
    assert (
        read_directory(jobs.directory / "traces").one("die").error
        == f"RuntimeError: {caller.stdout.splitlines()[-1]}"
    )


@pytest.mark.simulator
def test_a_handlers_spans_have_the_devices_time(jobs):
    script = """
    from tests.simcuda import controls

    def launch():
        with otel_torch.span("kernel"):
            controls.kernel(3 * 10**9)

    otel_torch.instrument()
    torch.ones(1, device="cuda")
    workers.join()
    rpc.rpc_sync("w0", launch)
    controls.drain()
    workers.leave()
    """
    kernel = run_job(jobs, 1, START + script, env=simcuda.preload()).spans.one("kernel")
    assert (kernel["torch.clock"], kernel["torch.rpc.path"]) == ("cuda", "rpc_sync#launch(w0 -> w0)")
    assert kernel.ms >= 2999 and kernel.parent["torch.clock"] == "host"


def test_uninstrument_restores_all_that_was_wrapped(jobs):
    script = """
    from torch.distributed.autograd import backward
    from torch.distributed.optim import DistributedOptimizer

    owners = [rpc, rpc.api, rpc.PyRRef, rpc.internal._InternalRPCPickler, torch._C.Future]
    owners += [DistributedOptimizer]
    owners += [dist.autograd, dist.autograd.context, torch.autograd.profiler.record_function]

    def look():
        builtins = list(torch.jit._builtins._get_builtin_table().values()).count("aten::dist_backward")
        return [dict(vars(owner)) for owner in owners], backward, builtins

    before = look()
    otel_torch.instrument(ops=True)
    assert all(now != then for now, then in zip(look()[0], before[0]))
    otel_torch.uninstrument()
    for now, then in zip(look()[0], before[0]):
        assert not [name for name in {*now, *then} if now.get(name) is not then.get(name)]
    assert look()[1:] == before[1:]
    """
    jobs.run(START + script)
