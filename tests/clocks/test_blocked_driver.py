"""Any CUDA call can block while the device hangs. Python's other threads must go on, and report the stall."""

import pytest

pytestmark = pytest.mark.simulator

TRAINING = """
    import faulthandler, os, threading, time, torch, otel_torch
    from tests.clocks.truth import SECOND
    from tests.simcuda import controls
    from tests.support.processes import wait_until
    from tests.support.traces import read_directory

    def exit_once(condition):
        "The user's own watchdog, which needs the GIL."
        def watch():
            wait_until(lambda: condition(read_directory(os.environ["OTEL_TORCH_DIRECTORY"])))
            os._exit(0)
        threading.Thread(target=watch, daemon=True).start()

    faulthandler.dump_traceback_later(40, exit=True)
    model = torch.nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.ones(4, device="cuda")
    model(x).sum().backward()
    otel_torch.configure(stall_timeout=1)
    otel_torch.instrument()
    for _ in range(2):
        model(x).sum().backward()
        optimizer.step()
    controls.state.context_lock = True
"""


def test_a_stall_is_reported_while_queries_block(on_simulator):
    hang = """
    controls.hang()
    loss = model(x).sum()
    loss.backward()
    exit_once(lambda spans: spans.of_kind("stall"))
    loss.item()
    """
    stall = on_simulator(TRAINING + hang).spans.of_kind("stall")[0]
    assert "loss.item()" in stall["code.stacktrace"]


@pytest.mark.parametrize("stream", ["torch.cuda.current_stream()", "torch.cuda.Stream()"])
def test_a_stall_is_reported_while_our_own_record_blocks_on_a_full_queue(on_simulator, stream):
    hang = f"""
    torch.cuda.set_stream({stream})
    controls.state.queue_depth = 64
    controls.hang()
    model(x).sum().backward()
    exit_once(lambda spans: spans.of_kind("stall"))
    while True:
        with otel_torch.span("only records"):
            pass
    """
    stall = on_simulator(TRAINING + hang).spans.of_kind("stall")[0]
    assert "only records" in stall["code.stacktrace"]


BLOCKED_READER = """
    otel_torch.configure(stall_timeout=float("inf"))
    timer, syncs = otel_torch.Timer(), controls.state.host_syncs
    controls.hang()
    timer.start("work")
    timer.stop("work")
    threading.Thread(target=torch.cuda.synchronize, daemon=True).start()
    wait_until(lambda: controls.state.host_syncs > syncs)
    assert not otel_torch.flush(0.5)
"""


def test_a_stream_is_found_stalled_while_the_query_about_it_blocks(on_simulator):
    wait = """
    while not otel_torch.flush(0.5):
        controls.skip(61 * SECOND)
    assert 0 < timer.totals_ms()["work"] < 60_000
    os._exit(0)
    """
    work = on_simulator(TRAINING + BLOCKED_READER + wait).spans.one("work")
    assert (work["torch.clock"], work["torch.clock_fallback"]) == ("host", "device_stalled")


def test_the_interpreter_exits_while_a_query_blocks(on_simulator):
    leave = """
    otel_torch.shutdown(2)
    raise SystemExit(7)
    """
    work = on_simulator(TRAINING + BLOCKED_READER + leave, expect=7).spans.one("work")
    assert (work["torch.clock"], work["torch.clock_fallback"]) == ("host", "shutdown")
