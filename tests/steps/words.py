"""Loops written as words, and what the detector makes of them."""

from otel_torch._recording import events
from otel_torch._recording.events import Caller, LoopEvent
from otel_torch._steps import rulings
from otel_torch._steps.detector import StepDetector

# Those that have a span. The other events decide, but are not shown.
SHOWN = "fetch forward inference call backward update bare_update unmarked span pause mark".split()
_CALLERS = {"": None, "ours": Caller("ours", False), "request": Caller(1, True), "other": Caller(2, True)}


def parse(text):
    """`fetch:val` names the iterator, and `get_batch` has none.

    `update:a/1` names the optimizer and its group, and `inference@request` runs under that caller.
    """
    parsed = []
    for word in text.split():
        word, _, caller = word.partition("@")
        kind, _, subject = word.partition(":")
        if kind == "get_batch":
            kind, subject = events.FETCH, None
        elif kind in (events.FETCH, events.LEFT_LOADER, events.LOST_LOADER):
            subject = subject or "train"
        elif kind in (events.UPDATE, events.BARE_UPDATE):
            subject = subject.partition("/")[::2]
        parsed.append(LoopEvent(kind, subject, caller=_CALLERS[caller]))
    return parsed


def place(log, detector=None, after_each=lambda detector: None):
    """For each event, the trace that it landed in: `(kind, position)`, or where it went instead."""
    detector, places, opened, count = detector or StepDetector(), [], None, 0
    for event in log:
        for ruling in detector.feed(event):
            if isinstance(ruling, rulings.Close):
                assert opened is not None
                opened = None
            elif isinstance(ruling, rulings.Place):
                assert ruling.first is log[len(places)]
                where = ruling.where
                if where == rulings.OPEN:
                    assert opened is not None
                    where = opened
                elif where not in (rulings.OUTSIDE, rulings.NOWHERE, rulings.NEXT):
                    assert opened is None
                    count += 1
                    where = (where, count)
                    opened = None if where[0] == rulings.MARKED_STEP else where
                places += [where] * ruling.events
        after_each(detector)
    return places


def outline(text, detector=None):
    """As in `step(fetch forward) eval(inference) outside(span)`, once the loop has ended."""
    log, groups = parse(f"{text} end"), []
    places = place(log, detector)
    for index, (event, where) in enumerate(zip(log, places, strict=True)):
        is_void = event.kind == events.FETCH and log[index + 1].kind == events.EXHAUSTED
        if event.kind in SHOWN and not is_void:
            if not groups or groups[-1][0] != where:
                groups.append((where, []))
            groups[-1][1].append(event.kind)
    return " ".join(
        f"{where if isinstance(where, str) else where[0]}({' '.join(kinds)})" for where, kinds in groups
    )
