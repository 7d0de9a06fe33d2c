"""Peers that die, lag or never come. The job must end as it would have without us."""

import pytest

from tests.hooks.collectives.support import collectives, run, with_prelude
from tests.support.processes import wait_until
from tests.support.traces import read_directory


def test_a_dead_peer_gives_error_spans(jobs):
    script = """
        trace()
        dist.init_process_group("gloo")
        groups = [dist.new_group() for _ in range(3)]
        if rank == 1:
            await_signal("launched")
            os._exit(0)
        works = [
            dist.all_reduce(x, group=groups[0], async_op=True),
            dist.reduce_scatter_tensor(torch.ones(3), x, group=groups[1], async_op=True),
            dist.irecv(x, 1, group=groups[2]),
        ]
        signal("launched")
        errors = []
        for wait in [work.wait for work in works] + [dist.monitored_barrier]:
            try:
                wait()
            except RuntimeError as error:
                errors.append(str(error))
        print(json.dumps(errors))
    """
    (survivor, _), spans = run(jobs, 2, script)

    calls = collectives(spans, 0)
    assert [span.name for span in calls] == ["all_reduce", "reduce_scatter", "recv", "monitored_barrier"]
    for span, raised in zip(calls, survivor.result, strict=True):
        assert raised[:60] in span.error


@pytest.mark.parametrize("peer", ["joins", "dies", "never comes"])
def test_exit_with_work_pending(jobs, peer):
    """The peer acts while rank 0's interpreter is being torn down, when a callback would abort it."""
    script = """
        import ctypes

        class DuringTeardown:
            def __del__(self, done=open, sleep=time.sleep, finalizing=sys.is_finalizing):
                assert finalizing()
                done("tearing down", "w").close()
                while not self.is_over():
                    sleep(0.01)
                sleep(0.2)

        dist.init_process_group("gloo")
        trace()
        if rank == 0:
            works = [dist.barrier(async_op=True), dist.irecv(x, 1)]
            # gloo itself waits for its work if the group is freed, and frees that work on its own thread.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((dist.group.WORLD, works)))
            sys.last_words = DuringTeardown()
            sys.last_words.is_over = (lambda: True) if sys.argv[1] == "never comes" else works[0].is_completed
        else:
            await_signal("tearing down")
            if sys.argv[1] == "joins":
                dist.barrier()
            if sys.argv[1] != "dies":
                await_signal("the end")
            os._exit(0)
    """
    leaver, _ = jobs.start_ranks(2, with_prelude(script), peer)

    assert "otel-torch" not in leaver.wait().stderr
    assert (jobs.directory / "tearing down").exists()
    calls = collectives(read_directory(jobs.directory), 0)
    assert [(span.name, span["torch.timing"]) for span in calls] == [
        ("barrier", "launch_only"),
        ("recv", "launch_only"),
    ]


def test_a_group_that_ddp_frees_with_work_pending(jobs):
    """DDP's reducer holds the GIL while the group waits for that work."""
    script = """
        import gc

        dist.init_process_group("gloo")
        trace()
        group = dist.new_group()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        reducer = model.reducer
        if rank == 0:
            work = dist.barrier(group, async_op=True)
            dist.destroy_process_group(group)
            del group, model
            gc.collect()
            signal("freeing")
            del reducer
        else:
            await_signal("freeing")
            time.sleep(0.2)
            dist.barrier(group)
        dist.monitored_barrier()
    """
    _, spans = run(jobs, 2, script)

    assert [span.attributes.get("torch.timing") for span in spans.named("barrier")] == ["launch_only", None]


def test_a_stall_names_the_collective_that_a_rank_is_stuck_in(jobs):
    script = """
        dist.init_process_group("gloo")
        trace(stall_timeout=0.5)
        dist.barrier()
        await_signal("the end") if rank else dist.all_reduce(x)
    """
    jobs.start_ranks(2, with_prelude(script))

    def stuck():
        stalls = read_directory(jobs.directory).named("stall")
        return [span for span in stalls if span.attributes.get("torch.stall.collective.op") == "all_reduce"]

    stall = wait_until(stuck)[0]
    assert [stall[f"torch.stall.collective.{name}"] for name in ("group", "sequence", "pending")] == [
        "0",
        1,
        True,
    ]


def test_a_stall_names_the_oldest_call_that_is_known_to_be_unfinished(jobs):
    script = """
        dist.init_process_group("gloo")
        trace(stall_timeout=0.5)
        if rank:
            dist.recv(x, 0)
            await_signal("the end")
        sent = dist.isend(x, 1)  # it completes, which we would see only at wait()
        works = [dist.all_reduce(x, async_op=True), dist.broadcast(x.clone(), 0, async_op=True)]
        with otel_torch.step():
            works[-1].wait()
    """
    jobs.start_ranks(2, with_prelude(script))

    stall = wait_until(
        lambda: [s for s in read_directory(jobs.directory).named("stall") if not s["torch.rank"]]
    )[0]
    assert (stall["torch.stall.collective.op"], stall["torch.stall.collective.pending"]) == (
        "all_reduce",
        True,
    )
