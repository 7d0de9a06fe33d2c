"""What a capture and its replays count as. tests/gpu has the tests of graphs that a real GPU can run."""

import itertools

import pytest

from tests.clocks.truth import MS, assert_duration

pytestmark = pytest.mark.simulator

SET_UP = """
    import torch, otel_torch
    from tests.clocks.truth import MS, SECOND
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


def test_a_captured_step_is_no_step_and_each_replay_is_one(on_simulator):
    spans = on_simulator(SET_UP + WHOLE_STEP + CATCH_UP).spans
    steps = sorted(spans.named("rank 0"), key=lambda span: span["torch.step"])
    assert [step["torch.step"] for step in steps] == [0, 1, 2, 3, 4]
    assert [step.tree() for step in steps[2:]] == ["rank 0(graph)"] * 3
    assert spans.one("capture").parent is steps[1]
    assert all(first.end == second.start for first, second in itertools.pairwise(steps[1:]))
    for span in spans.named("graph"):
        assert_duration(span, 20 * MS)


def test_a_capture_leaves_no_phases(on_simulator):
    spans = on_simulator(SET_UP + WHOLE_STEP + CATCH_UP).spans
    assert spans.one("capture").tree() == "capture"
    assert [len(spans.named(name)) for name in ("forward", "backward", "optimizer")] == [2, 2, 2]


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
