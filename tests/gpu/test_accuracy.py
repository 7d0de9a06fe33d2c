"""Spans against the script's own CUDA events."""

from tests.clocks.truth import assert_duration, assert_start

# `_sleep` counts cycles: about a nanosecond each on a GPU, and exactly one on the simulator.


def test_a_span_lasts_as_long_as_its_kernels_although_the_host_left_at_once(on_device):
    job = on_device("""
        import json, torch, otel_torch
        from tests.gpu.device import event

        otel_torch.configure()
        witnesses = {}
        for name, stream in {"default": torch.cuda.current_stream(), "side": torch.cuda.Stream()}.items():
            with torch.cuda.stream(stream):
                torch.cuda._sleep(2_000_000_000)
                for cycles in (0, 5_000, 100_000, 2_000_000, 50_000_000):
                    before = event()
                    with otel_torch.span(f"{name} {cycles}"):
                        entered = event()
                        torch.cuda._sleep(cycles)
                        leaving = event()
                    witnesses[f"{name} {cycles}"] = before, entered, leaving, event()
                assert not before.query(), "the host waited for the device"
        torch.cuda.synchronize()
        print(json.dumps({
            name: [entered.elapsed_time(leaving) * 1e6, before.elapsed_time(after) * 1e6]
            for name, (before, entered, leaving, after) in witnesses.items()
        }))
    """)
    for name, (least, most) in job.result.items():
        assert_duration(job.spans.one(name), least, most)
    default, side = job.spans.one("default 50000000"), job.spans.one("side 50000000")
    assert default["torch.device.name"] == side["torch.device.name"] == "cuda:0"
    assert default["torch.device.stream"] != side["torch.device.stream"]
    assert default["torch.device.queue_ns"] > default["torch.host.duration_ns"]


def test_streams_overlap_and_a_wait_for_another_stream_counts(on_device):
    job = on_device("""
        import torch, otel_torch
        from tests.gpu import device

        otel_torch.configure()
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        device.run_ahead()
        side.wait_stream(main)
        with otel_torch.span("both"):
            with torch.cuda.stream(side), otel_torch.span("long"):
                device.occupy(0.1)
            with otel_torch.span("short"):
                device.occupy(0.02)
            main.wait_stream(side)
        device.catch_up()
    """)
    both, long, short = map(job.spans.one, ("both", "long", "short"))
    assert long["torch.device.stream"] != short["torch.device.stream"] == both["torch.device.stream"]
    assert long.start < short.end < long.end
    assert 4 < long.ms / short.ms < 6
    assert abs(both.ms - long.ms) < 1


def test_a_span_starts_on_the_wall_clock_when_the_device_came_to_it(on_device):
    job = on_device("""
        import json, time, torch, otel_torch

        otel_torch.configure()
        before, entered = torch.cuda.Event(), torch.cuda.Event()
        bounds = []
        for _ in range(50):
            earliest = time.time_ns()
            torch.cuda._sleep(10_000_000)
            before.record()
            with otel_torch.span("work"):
                entered.record()
            while True:
                now = time.time_ns()
                if before.query():
                    break
                earliest = now
            while not entered.query():
                pass
            bounds.append([earliest, time.time_ns()])
        print(json.dumps(bounds))
    """)
    for span, (earliest, latest) in zip(job.spans.named("work"), job.result, strict=True):
        assert span["torch.clock"] == "cuda"
        assert_start(span, earliest, latest)


def test_a_timer_gives_device_time_with_tracing_off(on_device):
    job = on_device("""
        import json, torch, otel_torch

        before, entered, leaving, after = (torch.cuda.Event(enable_timing=True) for _ in range(4))
        timer = otel_torch.Timer()
        torch.cuda._sleep(300_000_000)
        before.record()
        timer.start("work")
        entered.record()
        torch.cuda._sleep(20_000_000)
        leaving.record()
        timer.stop("work")
        after.record()
        total = timer.totals_ms()["work"]
        torch.cuda.synchronize()
        print(json.dumps([entered.elapsed_time(leaving), total, before.elapsed_time(after)]))
    """)
    least, total, most = job.result
    assert least * 0.9998 - 0.002 <= total <= most * 1.0002 + 0.002
