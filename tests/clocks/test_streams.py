"""Several streams, devices and threads."""

from pathlib import Path

import pytest

from tests.clocks.truth import MS, assert_duration, assert_true

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize(("drift_ppm", "seeds"), [(0, (0, 40)), (100, (40, 80)), (-100, (80, 120))])
def test_random_programs_get_true_times_in_any_order_of_completion(on_simulator, drift_ppm, seeds):
    job = on_simulator(Path(__file__).with_name("random_program.py"), drift_ppm, *seeds)
    assert len(job.result) > 500
    assert_true(job.spans, job.result)

    def place(span):
        return span["torch.device.name"], span["torch.device.stream"]

    for span in job.spans:
        assert span["torch.device.queue_ns"] >= 0
        if span.parent and place(span.parent) == place(span):
            assert span.parent.start <= span.start <= span.end <= span.parent.end


def test_a_span_whose_stream_changes_ends_when_both_are_done(on_simulator):
    job = on_simulator("""
        import torch, otel_torch
        from tests.clocks.truth import MS, SECOND
        from tests.simcuda import controls

        otel_torch.configure()
        default, side = torch.cuda.current_stream(), torch.cuda.Stream()
        controls.kernel(30 * SECOND)
        for name, on_default, on_side in [("side is later", 10, 30), ("default is later", 50, 20)]:
            default.wait_stream(side)
            side.wait_stream(default)
            with otel_torch.span(name):
                controls.kernel(on_default * MS)
                torch.cuda.set_stream(side)
                controls.kernel(on_side * MS)
            torch.cuda.set_stream(default)
        controls.skip(40 * SECOND)
    """)
    assert_duration(job.spans.one("side is later"), 30 * MS)
    assert job.spans.one("side is later")["torch.timing"] == "upper_bound"
    assert_duration(job.spans.one("default is later"), 50 * MS)
    assert "torch.timing" not in job.spans.one("default is later").attributes


def test_spans_on_autograds_thread_lie_under_backward_on_the_forwards_stream(on_simulator):
    job = on_simulator("""
        import threading, torch, otel_torch
        from tests.clocks.truth import MS, SECOND
        from tests.simcuda import controls

        class Slow(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return x.clone()

            @staticmethod
            def backward(context, gradient):
                assert threading.current_thread() is not threading.main_thread()
                with otel_torch.span("slow gradient"):
                    controls.kernel(7 * MS)
                return gradient

        otel_torch.instrument()
        torch.cuda.set_device(1)
        model = torch.nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with torch.cuda.stream(torch.cuda.Stream()):
            controls.kernel(60 * SECOND)
            for _ in range(3):
                Slow.apply(model(torch.ones(2, 4, device="cuda"))).sum().backward()
                optimizer.step()
        controls.skip(70 * SECOND)
        assert otel_torch.flush(60)
        assert list(controls.contexts()) == [1]
    """)
    assert job.spans.trees() == ["step(rank 0(forward, backward(slow gradient), optimizer))"] * 3
    for span in job.spans.named("slow gradient"):
        assert_duration(span, 7 * MS)
        assert span["torch.device.name"] == "cuda:1"
        assert span["torch.device.stream"] == span.parent["torch.device.stream"] != 0
        assert span.parent.start <= span.start <= span.end <= span.parent.end


def test_only_threads_that_train_get_the_device_unasked(on_simulator):
    job = on_simulator("""
        import threading, otel_torch
        from tests.clocks.truth import MS, SECOND
        from tests.simcuda import controls

        def work(name, device):
            with otel_torch.span(name, device=device):
                controls.kernel(5 * MS)

        otel_torch.configure()
        controls.kernel(30 * SECOND)
        work("main, cpu", "cpu")
        for name, device in [("other", None), ("other, asked", "cuda:0")]:
            thread = threading.Thread(target=work, args=(name, device))
            thread.start()
            thread.join()
        controls.skip(40 * SECOND)
    """)
    assert job.spans.one("main, cpu")["torch.clock"] == job.spans.one("other")["torch.clock"] == "host"
    assert_duration(job.spans.one("other, asked"), 5 * MS)
