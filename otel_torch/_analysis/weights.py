"""Which steps speak for the run. Warm-up does not, nor does a step that was exported for being slow."""

from __future__ import annotations

from itertools import pairwise

from otel_torch import _names
from otel_torch._analysis.model import Attempt, Step
from otel_torch._analysis.numbers import median

# From this many times the usual length, the tracer exports a step whatever the sampling.
_SLOW = 2
# The first step allocates and compiles; in the second, DDP rebuilds its buckets.
_WARM_UP = 2
_LONGEST_WARM_UP = 10


def weigh(attempt: Attempt) -> None:
    """Let the ordinary steps stand for those that sampling passed over, or that `max_disk` removed."""
    steps = attempt.steps
    for step in steps:
        step.typical = not any(_names.KEPT in share.span.attributes for share in step.shares.values())
    usual = median(step.duration for step in steps if step.typical) or median(s.duration for s in steps)
    gaps = [gap for pair in pairwise(steps) if (gap := _unseen_between(*pair, usual))[0]]
    attempt.steps_run = len(steps) + sum(count for count, _ in gaps)
    if not gaps:
        return
    # A slow step that sampling would have taken anyway has no mark. If the fault's period is the
    # sampling's, all sampled steps are such, and only the gaps between them tell the usual length.
    usual = min(usual, median(time / count for count, time in gaps))
    for step in steps:
        step.typical = step.typical and step.duration < _SLOW * usual
    ordinary = [step for step in steps if step.typical]
    for step in ordinary:
        step.weight = 1 + (attempt.steps_run - len(steps)) / len(ordinary)


def _unseen_between(before: Step, after: Step, usual: float) -> tuple[int, int]:
    """How many steps ran between the two, and how long they took."""
    count, time = after.number - before.number - 1, after.start - before.end
    # Numbers also jump on a resume, or count tokens; then no time passes.
    return (count, time) if time > count * usual / 50 > 0 else (0, 0)


def mark_warm_up(attempt: Attempt, window: range | None) -> None:
    """An attempt's first steps, and those after them for as long as they compile."""
    steps = attempt.steps
    if not steps or (window and window.start > 0 and steps[0].number < window.start + attempt.sample_every):
        return
    for place, step in enumerate(steps[: min(_LONGEST_WARM_UP, len(steps) // 2)]):
        age = max(place, step.number - steps[0].number)
        causes = {pause.cause for share in step.shares.values() for pause in share.pauses}
        if age >= _LONGEST_WARM_UP or (age >= _WARM_UP and _names.Cause.COMPILE not in causes):
            break
        step.warm_up = True
