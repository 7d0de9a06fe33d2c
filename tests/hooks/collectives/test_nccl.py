"""The real NCCL process group on the simulator, as rank 0 of 2. No time here is a GPU's."""

import itertools
import textwrap

import pytest
import torch

from tests import simcuda
from tests.support.traces import read_directory

pytestmark = pytest.mark.simulator

PRELUDE = """
    import json, os, sys, torch, torch.distributed as dist
    from tests.simcuda import controls

    import otel_torch
    from otel_torch import span

    MS = 1_000_000
    device = torch.device("cuda", 0)
    x = torch.ones(256, device=device)
    controls.state.collective_ns = 20 * MS

    def join(**options):
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2, **options)

    def trace(**settings):
        otel_torch.configure(directory="traces", print_summary=False, **settings)
        otel_torch.instrument(skip=["gc", "setup"])

    def run_ahead():
        "From here on the device never waits for the host, so times are exact on a busy machine."
        controls.skip(100_000 * MS)
        controls.kernel(30_000 * MS)

    def finish():
        controls.skip(100_000 * MS)
        assert otel_torch.flush(60)
"""


def run(jobs, script, *arguments):
    job = jobs.run(textwrap.dedent(PRELUDE) + textwrap.dedent(script), *arguments, env=simcuda.preload())
    return job, read_directory(jobs.directory)


def device_ms(parent):
    calls = [span for span in parent.children if span.kind == "collective"]
    assert [(span["torch.clock"], span.attributes.get("torch.timing")) for span in calls] == [
        ("cuda", None)
    ] * len(calls)
    return [round(span.ms, 1) for span in calls]


@pytest.mark.parametrize(
    "order", ["trace, lazy", "trace, eager", "eager, use, trace", "high priority, trace"]
)
def test_a_collective_reads_its_own_time(jobs, order):
    script = """
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        for action in sys.argv[1].split(", "):
            {
                "trace": trace,
                "lazy": join,
                "eager": lambda: join(device_id=device),
                "high priority": lambda: join(pg_options=options),
                "use": lambda: dist.all_reduce(x, async_op=True).wait(),
            }[action]()

        for name in ("first", "hidden", "later"):
            run_ahead()
            with span(name):
                work = dist.all_reduce(x, async_op=True)
                controls.kernel(50 * MS)
                work.wait()
        with span("queued"):
            works = [dist.all_reduce(x, async_op=True) for _ in range(3)]
            works[-1].wait()
        with span("blocking"):
            dist.all_reduce(x)
        finish()
        assert controls.state.host_syncs == 0
    """
    _, spans = run(jobs, script, order)

    for name in ("first", "hidden", "later"):
        assert device_ms(spans.one(name)) == [20]
        assert round(spans.one(name).ms, 1) == 50
    assert device_ms(spans.one("queued")) == [20, 20, 20]
    assert device_ms(spans.one("blocking")) == [20]
    (hidden,), (blocking,) = spans.one("hidden").children, spans.one("blocking").children
    assert hidden["torch.device.stream"] != blocking["torch.device.stream"]
    unseen = order.count("use")
    numbers = [span["torch.collective.sequence"] for span in spans.named("all_reduce")]
    assert numbers == list(range(unseen, unseen + 7))


@pytest.mark.parametrize("eager", [False, True])
def test_every_kind_of_call_is_timed(jobs, eager):
    script = """
        import torch.distributed._functional_collectives as functional

        trace()
        join(device_id=device if sys.argv[1] == "True" else None)
        other, both = dist.new_group([0, 1]), torch.ones(512, device=device)
        exchange = [dist.P2POp(op, x, 1) for op in (dist.isend, dist.irecv)]
        dist.all_reduce(x)

        def coalesced():
            with dist._coalescing_manager(device=device, async_ops=True) as manager:
                dist.broadcast(x, 0, async_op=True)
                dist.broadcast(both, 0, async_op=True)
            return manager.works

        calls = {
            "two groups": lambda: [dist.all_reduce(x, group=g, async_op=True) for g in (None, other)],
            "gathers": lambda: [
                dist.all_gather_into_tensor(both, x, async_op=True),
                dist.reduce_scatter_tensor(x, both, async_op=True),
            ],
            "functional": lambda: [functional.all_reduce(x, "sum", dist.group.WORLD)],
            "messages": lambda: [dist.isend(x, 1), dist.irecv(x, 1)],
            "batch": lambda: dist.batch_isend_irecv(exchange),
            "coalesced": coalesced,
            "after": lambda: [dist.all_reduce(x, async_op=True)],
        }
        for name, call in calls.items():
            run_ahead()
            with span(name):
                for work in call():
                    work.wait()
        finish()
    """
    _, spans = run(jobs, script, eager)

    for name in ("two groups", "gathers", "messages", "batch", "coalesced"):
        assert device_ms(spans.one(name)) == [20, 20], name
    assert device_ms(spans.one("functional")) == [20]
    assert round(spans.one("two groups").ms) == round(spans.one("batch").ms) == 20
    for name in ("send", "recv"):
        messages = [
            (span["torch.collective.peer"], span["torch.collective.sequence"]) for span in spans.named(name)
        ]
        assert messages == [(1, 0), (1, 1)]
    numbers = [
        span["torch.collective.sequence"]
        for name in ("coalesced", "after")
        for span in spans.one(name).children
    ]
    assert numbers[0] <= numbers[1] < numbers[2]


def test_ddp_and_fsdp2_have_device_times(jobs):
    script = """
        from torch import nn
        from torch.distributed.fsdp import fully_shard

        trace()
        join(device_id=device)
        replicated = nn.parallel.DistributedDataParallel(nn.Linear(256, 4).cuda(), init_sync=False)
        sharded = nn.Sequential(nn.Linear(256, 4), nn.Linear(4, 4)).cuda()
        for module in (*sharded, sharded):
            fully_shard(module)
        for model in (replicated, sharded):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            run_ahead()
            with otel_torch.step():
                model(x).sum().backward()
                optimizer.step()
        finish()
    """
    _, spans = run(jobs, script)

    ddp, fsdp = spans.named("backward")
    assert device_ms(ddp) == [20]
    assert device_ms(spans.named("forward")[1]) == [20, 20]
    assert device_ms(fsdp) == [20] * 4
    assert sorted((span.name, span["torch.module.path"]) for span in fsdp.children) == [
        (name, path) for name in ("all_gather", "reduce_scatter") for path in "01"
    ]


def test_memory_streams_and_schedule_are_as_without_tracing(jobs):
    script = """
        if sys.argv[1] == "traced":
            trace()
        join()
        dist.all_reduce(x, async_op=True).wait()
        run_ahead()
        began, reused = controls.next_start(), 0
        for _ in range(20):
            gradient = torch.empty(8 << 20, device=device)
            address, work = gradient.data_ptr(), dist.all_reduce(gradient, async_op=True)
            del gradient
            reused += torch.empty(8 << 20, device=device).data_ptr() == address
            controls.kernel(50 * MS)
            work.wait()
            del work
        seen = {
            "device time": controls.next_start() - began,
            "reused in flight": reused,
            "reserved": torch.cuda.memory_reserved(),
            "next stream": torch.cuda.Stream().stream_id,
            "host syncs": controls.state.host_syncs,
        }
        finish()
        print(json.dumps(seen))
    """
    plain, _ = run(jobs, script, "plain")
    traced, spans = run(jobs, script, "traced")

    assert traced.result == plain.result
    assert traced.result["reused in flight"] == 0
    assert [round(span.ms, 1) for span in spans.named("all_reduce")[1:]] == [20] * 20


def test_what_cannot_be_timed_says_so(jobs):
    script = """
        join(device_id=device)
        run_ahead()
        dist.all_reduce(x, async_op=True)
        trace()
        with span("its stream was never seen idle"):
            dist.all_reduce(x, async_op=True).wait()
        dist.isend(x, 1).wait()
        finish()

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.broadcast(x, 0, async_op=True).wait()
        graph.replay()
        finish()

        trace(clock="host")
        with span("host clock"):
            dist.all_reduce(x)
        finish()
    """
    _, spans = run(jobs, script)

    for name in ("its stream was never seen idle", "host clock"):
        (call,) = spans.one(name).children
        assert (call["torch.clock"], call["torch.timing"]) == ("host", "launch_only")
    assert not spans.named("broadcast")
    assert "torch.collective.sequence" not in spans.one("send").attributes


def test_each_backend_of_a_mixed_group_has_its_own_clock_and_count(jobs):
    script = """
        trace()
        dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
        for tensor in (x, torch.ones(1), x, torch.ones(1)):
            dist.all_reduce(tensor)
        finish()
    """
    _, spans = run(jobs, script)

    keys = ("torch.collective.group", "torch.collective.sequence", "torch.clock")
    assert sorted(tuple(span[key] for key in keys) for span in spans.named("all_reduce")) == [
        ("0", 0, "cuda"),
        ("0", 1, "cuda"),
        ("0:cpu", 0, "host"),
        ("0:cpu", 1, "host"),
    ]


@pytest.mark.parametrize("eager", [False, True])
def test_time_queued_behind_a_call_on_another_stream_is_left_out(jobs, eager):
    script = """
        trace()
        join(device_id=device if sys.argv[1] == "True" else None)
        streams = [torch.cuda.Stream() for _ in range(2)]

        def blocking(stream):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                dist.all_reduce(x)

        for _ in range(2):
            run_ahead()
            dist.all_reduce(x, async_op=True).wait()
            dist.isend(x, 1).wait()
        run_ahead()
        with span("collectives"):
            blocking(streams[0])
            blocking(streams[1])
            dist.all_reduce(x, async_op=True)
            blocking(streams[0])
        run_ahead()
        with span("with a message"):
            blocking(streams[0])
            controls.kernel(5 * MS)
            dist.isend(x, 1)
            blocking(streams[1])
        finish()
    """
    _, spans = run(jobs, script, eager)

    calls = spans.one("collectives").children
    assert device_ms(spans.one("collectives")) == [20] * 4
    assert all(first.end <= second.start for first, second in itertools.pairwise(calls))
    assert device_ms(spans.one("with a message")) == [20] * 3


def test_a_capture_on_another_thread_survives_the_search_for_nccls_stream(jobs):
    script = """
        import threading

        trace()
        join(device_id=device)
        y = x.clone()
        dist.all_reduce(x)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            y.add_(1)
            thread = threading.Thread(target=lambda: dist.all_reduce(x, async_op=True).wait())
            thread.start()
            thread.join()
            y.add_(1)
        run_ahead()
        with span("after"):
            dist.all_reduce(x, async_op=True).wait()
        finish()
    """
    _, spans = run(jobs, script)

    assert device_ms(spans.one("after")) == [20]


def test_captures_that_begin_during_the_search_survive_it(jobs):
    script = """
        import threading

        trace()
        join(device_id=device)
        controls.state.collective_ns = 0  # so the stream is never seen busy, and the search goes on
        y, side = x.clone(), torch.cuda.Stream()
        groups = [dist.new_group([0, 1]) for _ in range(4)]
        sys.setswitchinterval(1e-5)

        def communicate():
            for group in groups * 32:
                dist.all_reduce(x, group=group, async_op=True)

        thread = threading.Thread(target=communicate)
        thread.start()
        with torch.cuda.stream(side):
            while thread.is_alive():
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(capture_error_mode="thread_local")
                y.add_(1)
                graph.capture_end()
        finish()
    """
    _, spans = run(jobs, script)

    assert len(spans.named("all_reduce")) == 128


@pytest.mark.parametrize("eager", [False, True])
def test_compiled_sends_and_receives_are_timed(jobs, eager):
    script = """
        trace()
        join(device_id=device if sys.argv[1] == "True" else None)
        operators, y, group = torch.ops._c10d_functional, x.clone(), dist.group.WORLD.group_name
        if not hasattr(operators, "batch_p2p_ops"):
            sys.exit()

        def batch():
            return operators.batch_p2p_ops(["isend", "irecv"], [1, 1], [0, 0], [x, y], group)

        calls = {
            "first batch": batch,
            "alone": lambda: [operators.isend(x, 1, 0, group), operators.irecv(y, 1, 0, group)],
            "later batch": batch,
            "two batches": lambda: batch() + batch(),
        }
        for name, call in calls.items():
            run_ahead()
            with span(name):
                for tensor in call():
                    operators.wait_tensor(tensor)
        finish()
    """
    _, spans = run(jobs, script, eager)

    for name, count in {"first batch": 2, "alone": 2, "later batch": 2, "two batches": 4}.items():
        assert not spans or device_ms(spans.one(name)) == [20] * count, name
    assert bool(spans) == hasattr(torch.ops._c10d_functional, "batch_p2p_ops")


HANG = """
    import threading
    from tests.support.processes import wait_until
    from tests.support.traces import read_directory

    def exit_at_the_first_stall():
        wait_until(lambda: read_directory("traces").of_kind("stall"))
        os._exit(0)

    model = torch.nn.Linear(256, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(x).sum().backward()
    join()
    trace(stall_timeout=1)
    for step in range(6):
        if step == 3:
            controls.state.collective_ns = 10**17
        model(x).sum().backward()
        dist.all_reduce(x, async_op=sys.argv[1] == "async")
        controls.state.collective_ns = 20 * MS
        optimizer.step()
    model(x).sum().backward()
    dist.all_reduce(x)
    threading.Thread(target=exit_at_the_first_stall).start()
    controls.state.context_lock = sys.argv[1] == "blocked queries"
    torch.cuda.synchronize()
"""


@pytest.mark.parametrize(("how", "sequence"), [("async", 3), ("blocking", 3), ("blocked queries", None)])
def test_a_stall_names_the_oldest_unfinished_collective(jobs, how, sequence):
    """While CUDA does not answer, we cannot tell which call that is, and a guess would blame a rank."""
    _, spans = run(jobs, HANG, how)

    stall = spans.of_kind("stall")[0].attributes
    keys = ("op", "group", "sequence", "pending")
    assert [stall.get(f"torch.stall.collective.{key}") for key in keys] == ["all_reduce", "0", sequence, True]


def test_calls_on_rocm_say_why_they_have_the_hosts_times(jobs):
    script = """
        torch.version.hip = "7.0"
        trace()
        join()
        dist.all_reduce(x)
        finish()
    """
    call = run(jobs, script)[1].one("all_reduce")

    assert (call["torch.timing"], call["torch.clock_fallback"]) == ("launch_only", "unsupported_accelerator")


def test_tracing_collectives_makes_no_context_on_another_device(jobs):
    script = """
        torch.cuda.set_device(1)
        trace()
        join(device_id=device)
        for async_op in (True, True, False):
            dist.all_reduce(x, async_op=async_op)
        finish()
        print(list(controls.contexts()))
    """
    on_second_device = textwrap.dedent(PRELUDE).replace('"cuda", 0', '"cuda", 1')
    assert jobs.run(on_second_device + textwrap.dedent(script), env=simcuda.preload()).result == [1]
