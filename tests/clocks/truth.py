"""What a span's times should be, and how far off they may be."""

import contextlib
import time

US, MS, SECOND = 10**3, 10**6, 10**9
DAY = 86_400 * SECOND
START_TOLERANCE = 100 * US


def duration_tolerance(duration):
    return 2 * US + duration * 0.0002


def assert_duration(span, least, most=None):
    most = least if most is None else most
    measured = span.end - span.start
    assert span["torch.clock"] == "cuda", span.attributes
    assert least - duration_tolerance(least) <= measured <= most + duration_tolerance(most), span.name


def assert_start(span, earliest, latest):
    assert earliest - START_TOLERANCE <= span.start <= latest + START_TOLERANCE, span.name


def assert_true(spans, truths):
    """Hold each span to the bounds that `Witness` noted for it."""
    by_name = {span.name: span for span in spans}
    assert truths
    for name, (offset, before, entered, leaving, after) in truths.items():
        assert_start(by_name[name], before + offset, entered + offset)
        assert_duration(by_name[name], leaving - entered, after - before)


def wall_offset():
    readings = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(20)]
    before, wall, _ = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall - before


class Witness:
    """For scripts on the simulator: notes the stream's true time on both sides of each end of a span.

    The two readings are equal whenever the device has work queued, which makes the truth exact.
    """

    def __init__(self):
        self.truths = {}

    @contextlib.contextmanager
    def span(self, name):
        import otel_torch
        from tests.simcuda.controls import next_start

        name = f"{name} {len(self.truths)}"
        truth = self.truths[name] = [wall_offset(), next_start()]
        with otel_torch.span(name):
            truth.append(next_start())
            yield
            truth.append(next_start())
        truth.append(next_start())
