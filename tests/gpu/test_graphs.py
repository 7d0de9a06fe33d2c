"""CUDA graphs: captures stay whole, and replays have the device's times."""

import pytest

from tests.clocks.truth import assert_duration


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


@pytest.mark.parametrize("options", ["backend='cudagraphs'", "mode='reduce-overhead'"])
def test_the_compilers_own_graphs_keep_their_forward_and_backward(on_device, options):
    job = on_device(f"""
        import os, torch, otel_torch

        # A matrix product needs no generated kernel. Only the key of Inductor's cache would start Triton's
        # driver, which needs a C compiler. We hide the compiler, to be sure that nothing else does.
        import torch._inductor.config, torch.utils._triton

        torch.utils._triton.triton_hash_with_backend = lambda: "no kernels"
        torch._inductor.config.compile_threads = 1
        torch._inductor.config.force_disable_caches = True
        os.environ.update(PATH="", CC="", TORCHINDUCTOR_CACHE_DIR="cache", TRITON_CACHE_DIR="cache")

        otel_torch.instrument()
        model = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False)).cuda()
        compiled = torch.compile(model, {options})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        x = torch.ones(8, 64, device="cuda")
        for _ in range(5):
            optimizer.zero_grad()
            compiled(x).sum().backward()
            optimizer.step()
    """)
    assert job.spans.named("capture")
    steps = job.spans.named("rank 0")[2:]
    assert [step.tree() for step in steps] == ["rank 0(forward, backward, optimizer)"] * 3
    assert {span["torch.clock"] for step in steps for span in step.children} == {"cuda"}
