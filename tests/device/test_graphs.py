"""CUDA graphs: captures stay whole, and replays are what counts."""

import itertools

import pytest

from tests.device.truth import MS, assert_duration


def test_two_hundred_captures_with_events_pending_stay_whole(on_device):
    job = on_device("""
        import torch, otel_torch

        otel_torch.instrument()
        timer = otel_torch.Timer()
        x = torch.ones(4, device="cuda")
        side = torch.cuda.Stream()

        def leave_events_pending():
            timer.start("before")
            with otel_torch.span("before"):
                torch.cuda._sleep(1_000_000)

        def captured():
            timer.stop("before")
            with otel_torch.span("inside"):
                x.add_(1)
            otel_torch.flush(0.02)  # the background thread reads events now

        for _ in range(100):
            leave_events_pending()
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                captured()

            leave_events_pending()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(side):
                graph.capture_begin()
                captured()
                graph.capture_end()
        torch.cuda.synchronize()
    """)
    assert [span["torch.clock"] for span in job.spans.named("before")] == ["cuda"] * 400
    assert [span["torch.clock_fallback"] for span in job.spans.named("inside")] == ["graph_capture"] * 200


def test_a_loop_that_only_replays_has_steps_with_the_devices_times(on_device):
    job = on_device("""
        import json, torch, otel_torch

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.cuda._sleep(5_000_000)
        otel_torch.instrument()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
        torch.cuda._sleep(1_000_000_000)
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        print(json.dumps([start.elapsed_time(end) * 1e6 for start, end in zip(events, events[1:])]))
    """)
    assert job.spans.trees() == ["step(rank 0(graph))"] * 5
    for span, outside in zip(job.spans.named("graph"), job.result, strict=True):
        assert_duration(span, outside * 0.95, outside)


SET_UP = """
    import torch, otel_torch
    from tests.device.truth import MS, SECOND
    from tests.simcuda import controls

    class Model(torch.nn.Linear):
        def forward(self, x):
            controls.kernel(20 * MS)
            return super().forward(x)

    otel_torch.instrument()
    controls.state.kernel_ns = controls.state.gemm_ns = 0
    model = Model(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.ones(2, 4, device="cuda")
    graph = torch.cuda.CUDAGraph()

    def get_ahead():
        assert controls.state.captured_records == 0
        controls.kernel(40 * SECOND)
"""
CATCH_UP = """
    controls.skip(50 * SECOND)
"""
WHOLE_STEP = """
    def train():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        train()
        train()
    with torch.cuda.graph(graph):
        train()
    get_ahead()
    for _ in range(3):
        graph.replay()
"""


@pytest.mark.simulator
def test_a_captured_step_is_no_step_and_each_replay_is_one(on_simulator):
    spans = on_simulator(SET_UP + WHOLE_STEP + CATCH_UP).spans
    steps = sorted(spans.named("rank 0"), key=lambda span: span["torch.step"])
    assert [step["torch.step"] for step in steps] == [0, 1, 2, 3, 4]
    assert [step.tree() for step in steps[2:]] == ["rank 0(graph)"] * 3
    assert spans.one("capture").parent is steps[1]
    assert all(first.end == second.start for first, second in itertools.pairwise(steps[1:]))
    for span in spans.named("graph"):
        assert_duration(span, 20 * MS)


@pytest.mark.simulator
def test_a_capture_leaves_no_phases(on_simulator):
    spans = on_simulator(SET_UP + WHOLE_STEP + CATCH_UP).spans
    assert spans.one("capture").tree() == "capture"
    assert [len(spans.named(name)) for name in ("forward", "backward", "optimizer")] == [2, 2, 2]


@pytest.mark.simulator
def test_replays_that_accumulate_for_an_eager_optimizer_share_a_step(on_simulator):
    loop = """
    with torch.cuda.graph(graph):
        model(x).sum().backward()
    get_ahead()
    for _ in range(3):
        graph.replay()
        graph.replay()
        optimizer.step()
    """
    spans = on_simulator(SET_UP + loop + CATCH_UP).spans
    assert [step.tree() for step in spans.named("rank 0")] == ["rank 0(graph, graph, optimizer)"] * 3


@pytest.mark.simulator
def test_replays_for_inference_nest_under_their_caller(on_simulator):
    loop = """
    with torch.cuda.graph(graph), torch.no_grad():
        model.eval()(x)
    get_ahead()
    for _ in range(3):
        with otel_torch.span("request"):
            graph.replay()
    """
    spans = on_simulator(SET_UP + loop + CATCH_UP).spans
    assert [span.tree() for span in spans.named("request")] == ["request(graph)"] * 3
    assert not spans.named("step")


@pytest.mark.simulator
def test_graphed_callables_keep_their_forward_and_backward(on_simulator):
    loop = """
    with otel_torch.span("pending"):
        controls.kernel(MS)
    torch.cuda.make_graphed_callables(model, (x,))
    get_ahead()
    for _ in range(4):
        model(x).sum().backward()
        optimizer.step()
    """
    spans = on_simulator(SET_UP + loop + CATCH_UP).spans
    steps = spans.named("rank 0")
    assert [step.tree() for step in steps[1:]] == ["rank 0(forward, backward, optimizer)"] * 3
    for step in steps[1:]:
        assert_duration(step.children[0], 20 * MS)


@pytest.mark.simulator
def test_the_compilers_own_graphs_keep_their_forward_and_backward(on_simulator):
    # The graph trees of mode="reduce-overhead", without the Triton kernels that the simulator cannot run.
    loop = """
    compiled = torch.compile(torch.nn.Sequential(torch.nn.Linear(4, 4)).cuda(), backend="cudagraphs")
    optimizer = torch.optim.SGD(compiled.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        compiled(x).sum().backward()
        optimizer.step()
    get_ahead()
    """
    spans = on_simulator(SET_UP + loop + CATCH_UP).spans
    assert spans.named("capture")
    assert [step.tree() for step in spans.named("rank 0")[2:]] == ["rank 0(forward, backward, optimizer)"] * 2


@pytest.mark.simulator
def test_steps_go_on_after_a_capture_that_failed(on_simulator):
    loop = """
    try:
        with torch.cuda.graph(graph):
            model(x).sum().item()
    except RuntimeError:
        torch.cuda.set_stream(torch.cuda.default_stream())
    else:
        raise AssertionError("the capture should have failed")
    get_ahead()
    for _ in range(2):
        model(x).sum().backward()
        optimizer.step()
    """
    spans = on_simulator(SET_UP + loop + CATCH_UP).spans
    assert [step.tree() for step in spans.named("rank 0")] == ["rank 0(forward, backward, optimizer)"] * 2
    assert {step["torch.clock"] for step in spans.named("rank 0")} == {"cuda"}
