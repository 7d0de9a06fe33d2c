"""How long a span waits for a ruling before it is placed by a guess, so that it can be exported."""

from __future__ import annotations

from time import monotonic_ns

from otel_torch._recording.tracer import process
from otel_torch._steps.loop_traces import LoopTraces
from otel_torch._steps.undecided import Undecided

_SECOND = 1_000_000_000
# Where waiting would change nothing, or nothing suggests that the process will train.
_SHORT_NS = 3 * _SECOND
# For an update or a fetch to show whether it was a step or an evaluation.
_LONG_NS = 60 * _SECOND
# Before the first update there are no habits to guess by, and a first rollout can take minutes.
_FIRST_STEP_NS = 600 * _SECOND
# The most spans that wait, at about 400 bytes each.
MAX_UNDECIDED = 10_000


def pin_overdue(traces: LoopTraces, everything: bool, is_full: bool, is_detecting: bool) -> None:
    """With `everything`, for a flush, no span that has ended waits. With `is_full`, no span at all does."""
    if not (traces.unruled or traces.for_next_trace):
        return
    now = monotonic_ns()
    patience = 0 if everything else _patience(traces, now, is_detecting)
    # A first rollout that has outlasted our patience, or our room, is still most likely step 0's.
    expect_training = not everything and patience == _FIRST_STEP_NS and not traces.loop.is_handler
    for waiting, limit in ((traces.for_next_trace, min(patience, _SHORT_NS)), (traces.unruled, patience)):
        for event in waiting:
            span = event.span
            if span is None or span.span_id:
                continue
            since = span.end_ns or (span.waiting and span.start_ns)
            if is_full or (since and (everything or now - since > limit)):
                traces.pin(event, expect_training)
    traces.forget_pinned()


def _patience(traces: LoopTraces, now: int, is_detecting: bool) -> int:
    detector, held = traces.detector, traces.detector.undecided
    if held is None:
        return _LONG_NS  # it is a handler, or waits for hindsight
    if not is_detecting:
        return _SHORT_NS if held.calls else _LONG_NS
    if detector.has_stepped:
        return _SHORT_NS if detector.is_sure_of_guess else _LONG_NS
    if held.trains:
        return _LONG_NS
    return _FIRST_STEP_NS if process.has_optimizer and not _is_serving(traces, held, now) else _SHORT_NS


def _is_serving(traces: LoopTraces, held: Undecided, now: int) -> bool:
    """A server may have an optimizer too, as when it has loaded a trainer's checkpoint."""
    first, last = held.first.span, traces.last_phase
    if traces.detector.has_loader or first is None or last is None:
        return False
    has_answered = held.first.caller is not None and now - (last.end_ns or now) > _SHORT_NS
    return held.is_for_request or has_answered or (not held.fetches and now - first.start_ns > _FIRST_STEP_NS)
