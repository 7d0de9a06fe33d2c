"""A step's spans while the host runs several steps ahead of the device."""

import itertools

import pytest

from tests.clocks.truth import SECOND, assert_duration

pytestmark = pytest.mark.simulator

# A step's kernels take 3 s and the host's part next to nothing, but for the fetches that are told to wait.
TRAINING = """
    import json, sys, torch, otel_torch
    from tests.clocks.truth import SECOND
    from tests.simcuda import controls

    controls.state.drift_ppm = 100
    waits = json.loads(sys.argv[1])

    class Batches(torch.utils.data.Dataset):
        def __len__(self):
            return len(waits)

        def __getitem__(self, index):
            if waits[index] == "starve":
                controls.drain()
                controls.skip(2 * SECOND)
            else:
                controls.skip(waits[index] * SECOND)
            return index

    class Model(torch.nn.Linear):
        def forward(self, x):
            with otel_torch.span("attention"):
                controls.kernel(3 * SECOND)
            return super().forward(x)

    otel_torch.instrument()
    model = Model(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.ones(2, 4, device="cuda")
    controls.kernel(20 * SECOND)
    syncs = controls.state.host_syncs
    for _ in torch.utils.data.DataLoader(Batches()):
        model(x).sum().backward()
        optimizer.step()
    controls.drain()
    assert otel_torch.flush(60)
    assert controls.state.host_syncs == syncs
"""


def test_steps_lie_end_to_end_with_their_spans_inside_and_data_is_starvation(on_simulator):
    spans = on_simulator(TRAINING, '[0, 0, 0, 0, 1, 0, "starve", 0]').spans
    for span in spans:
        span.children.sort(key=lambda child: (child.start, child.end))  # a fetch may take no time at all
    assert spans.trees() == ["step(rank 0(data, forward(attention), backward, optimizer))"] * 8
    assert {span["torch.clock"] for span in spans} == {"cuda"}

    steps = spans.named("rank 0")
    assert steps[3]["torch.device.queue_ns"] > 2 * 3 * SECOND
    assert all(first.end == second.start for first, second in itertools.pairwise(steps))
    for span in spans:
        assert all(span.start <= child.start <= child.end <= span.end for child in span.children)
        assert all(first.end <= second.start for first, second in itertools.pairwise(span.children))
    for span in spans.named("attention")[:6]:  # up to where the device has to wait for the host
        assert_duration(span, 3 * SECOND)

    hidden, starved = spans.named("data")[4], spans.named("data")[6]
    assert_duration(hidden, 0)
    assert hidden["torch.host.duration_ns"] >= SECOND
    assert_duration(starved, 2 * SECOND, 9 * SECOND)
    assert starved["torch.host.duration_ns"] > 10 * SECOND


def test_a_parent_on_the_hosts_clock_is_the_only_one_that_children_leave(on_simulator):
    job = on_simulator("""
        import otel_torch
        from tests.clocks.truth import MS, SECOND
        from tests.simcuda import controls

        otel_torch.configure()
        controls.kernel(30 * SECOND)
        with otel_torch.span("host", device="cpu"), otel_torch.span("outer"), otel_torch.span("inner"):
            controls.kernel(MS)
        controls.skip(40 * SECOND)
    """)
    assert job.spans.trees() == ["host(outer(inner))"]
    host, outer, inner = map(job.spans.one, ("host", "outer", "inner"))
    assert host.end < outer.start == inner.start < inner.end == outer.end
