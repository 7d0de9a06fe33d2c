"""What a job must never notice: calls, contexts, forks, exits, and our part in a device's failure."""

import pytest

from tests import simcuda
from tests.clocks.truth import MS, assert_duration

pytestmark = pytest.mark.simulator


def fallbacks(spans):
    return {(span["torch.clock"], span.attributes.get("torch.clock_fallback")) for span in spans}


def test_a_process_that_has_not_used_cuda_makes_no_cuda_call(on_simulator):
    job = on_simulator("""
        import torch
        from tests.simcuda import controls

        model = torch.nn.Linear(4, 4)
        calls = controls.state.calls
        import otel_torch

        otel_torch.instrument()
        timer = otel_torch.Timer()
        for device in (None, "cuda", "cuda:0", "cuda:0"):
            timer.start("timed", device=device)
            with otel_torch.span(f"on {device}", device=device, memory=True), torch.no_grad():
                model(torch.ones(4))
            timer.stop("timed")
        assert timer.totals_ms()["timed"] > 0
        assert otel_torch.shutdown(60)
        assert controls.state.calls == calls and not torch.cuda.is_initialized()
    """)
    assert fallbacks(job.spans.named("on None")) == {("host", None)}
    assert fallbacks(job.spans.named("on cuda:0") + job.spans.named("on cuda")) == {
        ("host", "device_not_in_use")
    }
    assert job.stderr.count("not using cuda:0") == 1


@pytest.mark.parametrize(
    ("first_use", "expected"),
    [
        ("controls.kernel(1)", ("cuda", None)),
        ("torch.xpu._initialized = True", ("host", "unsupported_accelerator")),
    ],
)
def test_a_device_first_used_after_some_steps_is_noticed(on_simulator, first_use, expected):
    job = on_simulator(f"""
        import torch, otel_torch
        from tests.simcuda import controls

        def take_steps(name):
            for _ in range(2):
                with otel_torch.step(), otel_torch.span(name):
                    pass

        otel_torch.configure()
        take_steps("before")
        {first_use}
        assert otel_torch.flush(60)
        take_steps("after")
    """)
    assert fallbacks(job.spans.named("before")) == {("host", None)}
    assert fallbacks(job.spans.named("after") + job.spans.named("rank 0")[2:]) == {expected}


def test_the_cuda_clock_where_there_is_none_warns_once_and_uses_the_hosts(on_simulator):
    job = on_simulator("""
        import otel_torch

        otel_torch.configure(clock="cuda")
        for _ in range(3):
            with otel_torch.step():
                pass
    """)
    assert job.stderr.count("not using cuda:0") == 1
    assert fallbacks(job.spans.named("rank 0")) == {("host", "device_not_in_use")}


def test_the_host_clock_records_no_event(on_simulator):
    job = on_simulator("""
        import otel_torch
        from tests.simcuda import controls

        controls.kernel(1)
        otel_torch.configure(clock="host")
        with otel_torch.step(), otel_torch.span("work", device="cuda:0"):
            controls.kernel(1)
        assert otel_torch.flush(60)
        assert controls.state.records == 0
    """)
    assert fallbacks(job.spans) == {("host", None)}


@pytest.mark.parametrize("selects_it", [True, False])
def test_no_context_appears_on_a_device_that_the_rank_does_not_use(on_simulator, selects_it):
    script = """
        import atexit, sys, threading, torch
        from tests.simcuda import controls

        atexit.register(lambda: print(list(controls.contexts())))  # runs after ours
        import otel_torch

        def work():
            timer = otel_torch.Timer()
            timer.start("timed", device="cuda:1")
            for device in (None, "cuda:0", "cuda:1", "cuda:9"):
                with otel_torch.span(f"on {device}", device=device, memory=True):
                    x.add_(1)
            timer.stop("timed")
            timer.totals_ms()

        otel_torch.configure()
        if sys.argv[1] == "True":
            torch.cuda.set_device(1)
        x = torch.ones(4, device="cuda:1")
        work()
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """
    job = on_simulator(script, selects_it)
    assert job.result == [1]
    assert fallbacks(job.spans.named("on cuda:1")) == {("cuda", None)}
    assert fallbacks(job.spans.named("on cuda:0") + job.spans.named("on cuda:9")) == {
        ("host", "device_not_in_use")
    }


def test_forked_loader_workers_touch_nothing(on_simulator):
    job = on_simulator("""
        import gc, os, sys, torch, otel_torch
        from tests.clocks.truth import SECOND
        from tests.simcuda import controls

        timer = otel_torch.Timer()

        class Samples(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            @otel_torch.traced("sample", device="cuda:0", memory=True)
            def __getitem__(self, index):
                timer.totals_ms()
                gc.collect()
                return controls.state.calls_after_fork

        otel_torch.instrument()
        controls.kernel(50 * SECOND)
        for _ in range(25):
            timer.start("pending")
            timer.stop("pending")
            with otel_torch.span("epoch"):
                loader = torch.utils.data.DataLoader(Samples(), num_workers=2, multiprocessing_context="fork")
                assert [int(calls) for calls in loader] == [0, 0]
        with otel_torch.span("round a fork"):
            child = os.fork()
        if child == 0:
            sys.exit(controls.state.calls_after_fork)  # through the interpreter's whole exit
        assert os.waitpid(child, 0)[1] == 0
        controls.skip(60 * SECOND)
    """)
    assert fallbacks(job.spans.named("epoch")) == {("cuda", None)}
    assert {span["torch.clock"] for span in job.spans.named("sample")} <= {"host"}
    assert "CUDA" not in job.stderr


def test_a_timer_in_a_forked_child_does_not_wait_for_its_parents_events(on_simulator):
    job = on_simulator("""
        import os, otel_torch
        from tests.simcuda import controls

        timer = otel_torch.Timer()
        controls.hang()
        timer.start("pending")
        timer.stop("pending")
        if os.fork() == 0:
            timer.start("child")
            timer.stop("child")
            assert all(0 < total < 60_000 for total in timer.totals_ms().values())
            os._exit(controls.state.calls_after_fork)
        assert os.wait()[1] == 0
    """)
    assert "otel-torch" not in job.stderr


def test_a_child_forked_before_cuda_was_used_gets_device_time(on_simulator):
    job = on_simulator("""
        import os, otel_torch
        from tests.clocks.truth import MS, SECOND
        from tests.simcuda import controls

        otel_torch.configure()
        with otel_torch.span("parent"):
            pass
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            controls.kernel(30 * SECOND)
            with otel_torch.span("child"):
                controls.kernel(5 * MS)
            controls.skip(40 * SECOND)
    """)
    assert_duration(job.spans.one("child"), 5 * MS)


def test_fifty_exits_with_work_pending_neither_abort_nor_hang(jobs):
    script = """
        import gc, os, random, sys, threading, time, otel_torch
        from tests.simcuda import controls

        def work():
            with otel_torch.span("work", device="cuda:0"):
                controls.kernel(100_000)

        def mark_for_ever():
            while True:
                with otel_torch.span("daemon", device="cuda:0"):
                    pass
                time.sleep(0.001)

        def job(number):
            otel_torch.configure(directory=f"traces{number}", print_summary=False)
            controls.kernel(random.Random(number).randrange(50_000_000))
            for _ in range(100):
                work()
            if number % 2:
                threading.Thread(target=mark_for_ever, daemon=True).start()
            sys.exit(7)

        # Once without CUDA, so that no child has anything left to import.
        otel_torch.configure(directory="traces", print_summary=False)
        ours = [thread for thread in threading.enumerate() if thread.name.startswith("otel-torch")]
        otel_torch.shutdown()
        # The kernel may count a thread for a moment after it has been joined, and fork() would warn of it.
        while any(os.path.exists(f"/proc/self/task/{thread.native_id}") for thread in ours):
            time.sleep(0.001)
        gc.freeze()
        for number in range(50):
            if os.fork() == 0:
                job(number)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
    """
    assert jobs.run(script, env=simcuda.preload()).stderr == ""


def test_a_hung_device_leaves_memory_flat_and_spans_on_the_hosts_clock(on_simulator):
    job = on_simulator("""
        import gc, json, sys, otel_torch
        from tests.clocks.truth import SECOND
        from tests.simcuda import controls

        otel_torch.configure(sample_every=1000, stall_timeout=float("inf"))
        timer = otel_torch.Timer()
        controls.hang()
        timer.start("hung")
        timer.stop("hung")
        readings = []
        for _ in range(8):
            for _ in range(5_000):
                with otel_torch.span("work"):
                    pass
            controls.skip(61 * SECOND)
            assert otel_torch.flush(60)
            gc.collect()
            readings.append([controls.state.live_events, sys.getallocatedblocks()])
        assert 0 < timer.totals_ms()["hung"] < 60_000
        assert controls.state.host_syncs == 0
        print(json.dumps(readings))
    """)
    (early_events, early_blocks), (events, blocks) = job.result[4], job.result[-1]
    assert events == early_events <= 32_768
    assert blocks - early_blocks < 1_500  # a tenth of a block for each span in between
    assert fallbacks(job.spans.named("work")) == {
        ("host", "device_stalled"),
        ("host", "event_pool_exhausted"),
    }


def test_a_stream_that_moves_again_gets_device_time_again(on_simulator):
    job = on_simulator("""
        import otel_torch
        from tests.clocks.truth import MS, SECOND
        from tests.simcuda import controls

        otel_torch.configure(stall_timeout=float("inf"))
        controls.kernel(1)
        with otel_torch.span("outer"):
            with otel_torch.span("before"):
                pass
            assert otel_torch.flush(60)
            controls.kernel(500 * SECOND)
            with otel_torch.span("during"):
                pass
            controls.skip(100 * SECOND)
            assert otel_torch.flush(60)
            controls.drain()
            controls.kernel(30 * SECOND)
            with otel_torch.span("after"):
                controls.kernel(5 * MS)
        controls.drain()
    """)
    assert fallbacks(job.spans.named("during")) == {("host", "device_stalled")}
    assert fallbacks(job.spans.named("outer")) == {("cuda", None)}
    assert_duration(job.spans.one("after"), 5 * MS)


def test_exit_does_not_wait_for_a_hung_device_beyond_its_deadline(on_simulator):
    job = on_simulator("""
        import otel_torch
        from tests.simcuda import controls

        otel_torch.configure()
        controls.hang()
        with otel_torch.span("work"):
            pass
        otel_torch.shutdown(3)
    """)
    assert job.spans.one("work")["torch.clock"] == "host"
    assert job.spans.one("work")["torch.clock_fallback"]


def test_after_a_sticky_error_the_user_sees_their_own_and_spans_say_why(on_simulator):
    script = """
        import torch, otel_torch
        from tests.clocks.truth import SECOND
        from tests.simcuda import controls

        otel_torch.configure()
        x = torch.ones(4, device="cuda")
        timer = otel_torch.Timer()
        controls.kernel(50 * SECOND)
        timer.start("pending")
        timer.stop("pending")
        controls.break_device(0)
        assert timer.totals_ms()["pending"] < 50_000
        y = torch.ones(4, device="cuda:1")
        with otel_torch.span("other device", device="cuda:1"):
            y.add_(1)
        with otel_torch.span("after"):
            x.add_(1)
    """
    job = on_simulator(script, expect=1)
    traceback = job.stderr[job.stderr.index("Traceback") :]
    assert job.stderr.count("Traceback") == 1
    assert "x.add_(1)" in traceback and "illegal memory access" in traceback
    assert "otel_torch/" not in traceback
    assert fallbacks(job.spans.named("pending") + job.spans.named("after")) == {("host", "device_error")}
    assert "illegal memory access" in job.spans.one("after").error
    assert job.spans.one("other device")["torch.clock"] == "cuda"


# How each accelerator looks to us before its first use, and after.
PRETENCES = {
    "rocm": ("controls.pretend_rocm()", "controls.kernel(1)"),
    "xpu": ("torch._C._has_xpu = True", "torch.xpu._initialized = True"),
    "mps": (
        "torch._C._has_mps, torch.backends.mps.is_available, torch.mps.current_allocated_memory = "
        "True, lambda: True, lambda: 0",
        "torch.mps.current_allocated_memory = lambda: 256",
    ),
}


@pytest.mark.parametrize("accelerator", PRETENCES)
def test_other_accelerators_get_the_hosts_clock_and_say_so(on_simulator, accelerator):
    build, first_use = PRETENCES[accelerator]
    job = on_simulator(f"""
        import torch, otel_torch
        from tests.simcuda import controls

        {build}
        otel_torch.instrument()
        with otel_torch.span("before"):
            pass
        assert "accelerator" not in str(otel_torch.summary())
        {first_use}
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.utils.data.DataLoader(torch.ones(2, 4)):
            with otel_torch.span("work"):
                model(x).sum().backward()
            optimizer.step()
        print(otel_torch.summary())
        assert controls.state.records == 0
    """)
    assert fallbacks(job.spans.named("before")) == {("host", None)}
    for name in ("rank 0", "data", "work", "forward", "backward", "optimizer"):
        assert fallbacks(job.spans.named(name)) == {("host", "unsupported_accelerator")}, name
    assert "cannot time this accelerator" in job.stdout
