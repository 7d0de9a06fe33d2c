"""What only shows with time: drift, float32, a wall clock that is set, and leaks."""

import itertools

import pytest

from tests.clocks.truth import MS, SECOND, assert_duration, assert_true

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize("drift_ppm", [100, -100])
def test_times_stay_true_under_drift_for_thirty_days(on_simulator, drift_ppm):
    script = """
        import json, sys, otel_torch
        from tests.clocks.truth import DAY, MS, SECOND, US, Witness
        from tests.simcuda import controls

        controls.state.drift_ppm, controls.state.tick_ns = int(sys.argv[1]), 512
        otel_torch.configure(stall_timeout=float("inf"))
        witness = Witness()

        def work():
            controls.kernel(5 * SECOND)
            for duration in (3 * US, 100 * US, 50 * MS, 3 * SECOND):
                with witness.span("work"):
                    controls.kernel(duration)
            controls.drain()

        work()
        assert otel_torch.flush(60)
        with witness.span("month"):
            for pause in [0] * 10 + [DAY] * 10 + [20 * DAY] + [0] * 10:
                controls.skip(pause)
                work()
                assert otel_torch.flush(60)
            work()
        controls.skip(3600 * SECOND)  # so these last are read long after the device passed them
        assert otel_torch.flush(60)
        assert controls.state.host_syncs == 0
        print(json.dumps(witness.truths))
    """
    job = on_simulator(script, drift_ppm)
    assert_true(job.spans, job.result)


def test_times_stay_true_when_anchors_queue_behind_the_users_work(on_simulator):
    job = on_simulator("""
        import json, time, otel_torch
        from tests.clocks.truth import MS, Witness
        from tests.simcuda import controls

        controls.state.one_queue = True
        controls.kernel(1)
        otel_torch.configure()
        witness = Witness()
        for _ in range(20):
            with witness.span("after a wait"):  # as after loss.item(): the device is idle
                controls.kernel(30 * MS)
            with witness.span("queued"):
                controls.kernel(MS)
            while controls.next_start() > time.monotonic_ns():
                time.sleep(0.001)
        assert otel_torch.flush(60)
        print(json.dumps(witness.truths))
    """)
    assert_true(job.spans, job.result)


@pytest.mark.parametrize("change", [-10 * SECOND, 10 * SECOND])
def test_a_step_of_the_wall_clock_moves_nothing_backwards_and_is_followed(on_simulator, change):
    script = """
        import json, sys, otel_torch
        from tests.clocks.truth import MS, SECOND, Witness
        from tests.simcuda import controls

        otel_torch.configure(stall_timeout=float("inf"))
        for number in range(10):
            controls.kernel(SECOND)
            with otel_torch.span("work", {"number": number}):
                controls.kernel(50 * MS)
                if number == 4:
                    controls.step_wall_clock(int(sys.argv[1]))
            controls.drain()
            assert otel_torch.flush(60)
        controls.skip(600 * SECOND)
        witness = Witness()
        with witness.span("later"):
            pass
        print(json.dumps(witness.truths))
    """
    job = on_simulator(script, change)
    work = job.spans.named("work")
    assert [span["number"] for span in work] == list(range(10))
    assert all(first.end <= second.start for first, second in itertools.pairwise(work))
    for span in work:
        assert_duration(span, 50 * MS)
    assert_true(job.spans, job.result)


def test_durations_stay_the_devices_when_the_hosts_clock_runs_away(on_simulator):
    job = on_simulator("""
        import json, otel_torch
        from tests.clocks.truth import SECOND, Witness
        from tests.simcuda import controls

        controls.state.drift_ppm = 50_000  # as while chrony slews the host's clock
        otel_torch.configure(stall_timeout=float("inf"))
        for _ in range(5):
            controls.kernel(10 * SECOND)
            with otel_torch.span("across two readings"):
                controls.kernel(20 * SECOND)
                controls.skip(11 * SECOND)
                otel_torch.flush(60)
            controls.drain()
            assert otel_torch.flush(60)
        controls.skip(SECOND)
        witness = Witness()
        with witness.span("later"):
            pass
        print(json.dumps(witness.truths))
    """)
    for span in job.spans.named("across two readings"):
        assert_duration(span, 21 * SECOND)
    ((offset, *times),) = job.result.values()
    assert abs(job.spans.one("later 0").start - offset - times[0]) < SECOND  # not the 7 s that it gained


def test_events_and_memory_stay_flat_over_a_hundred_thousand_spans(on_simulator):
    job = on_simulator("""
        import gc, json, sys, otel_torch
        from tests.simcuda import controls

        controls.kernel(1)
        otel_torch.configure(sample_every=100)
        readings = []
        for _ in range(10):
            for _ in range(10):
                for _ in range(100):
                    with otel_torch.step():
                        for _ in range(10):
                            with otel_torch.span("work"):
                                pass
                assert otel_torch.flush(60)
            gc.collect()
            readings.append([controls.state.live_events, sys.getallocatedblocks()])
        assert controls.state.destroyed_events == controls.state.host_syncs == 0
        print(json.dumps([controls.state.records, readings]))
    """)
    records, readings = job.result
    (_, early_blocks), (events, blocks) = readings[2], readings[-1]
    assert records >= 200_000
    assert events < 2_500  # about what lies between two flushes
    assert blocks - early_blocks < 7_000  # a tenth of a block for each span in between
    assert {span["torch.clock"] for span in job.spans.named("work")} == {"cuda"}


def test_a_timer_recycles_events_with_no_pipeline_and_is_exact_after_a_day(on_simulator):
    job = on_simulator("""
        import json, time, otel_torch
        from tests.clocks.truth import DAY, SECOND, US
        from tests.simcuda import controls

        timer = otel_torch.Timer()
        for _ in range(40):
            controls.kernel(10 * SECOND)
            for _ in range(500):
                timer.start("work")
                controls.kernel(100 * US)
                timer.stop("work")
            controls.skip(DAY)
            time.sleep(0.03)  # a skipped day gives the reader no time to run
        print(json.dumps([timer.totals_ms()["work"], controls.state.live_events]))
    """)
    total_ms, events = job.result
    assert total_ms == pytest.approx(40 * 500 * 0.1, rel=0.0003)
    assert events < 5_000
