"""`record()`: numbers for the current step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from otel_torch._clocks.scalars import read_later
from otel_torch._common import compiling, names
from otel_torch._common.attributes import MAX_NAME, clean_text
from otel_torch._common.compiling import never_compile, transparent
from otel_torch._common.faults import report_fault, warn_once
from otel_torch._common.step_values import MAX_NAMES, Reading
from otel_torch._recording import events
from otel_torch._recording.events import LoopEvent
from otel_torch._recording.loop import this_thread
from otel_torch._recording.tracer import Tracer, active

_KNOWN = {
    "loss": names.LOSS,
    "learning_rate": names.LEARNING_RATE,
    "samples": names.SAMPLES,
    "tokens": names.TOKENS,
    "flops": names.FLOPS,
    "peak_flops": names.PEAK_FLOPS,
}


@transparent
def record(values: Mapping[str, Any]) -> None:
    """Put numbers on the current step, as in `record({"loss": loss, "tokens": n})`.

    A device tensor is read later, with no synchronisation. `samples`, `tokens` and `flops` add up within a
    step. Of any other name, the step keeps the last value.
    """
    if not compiling.is_dynamo_compiling():
        _record(values)


def log_values(tracer: Tracer, readings: Mapping[str, Reading]) -> None:
    """A thread with no phases of its own, such as autograd's, records for the loop that ran last."""
    loop = this_thread.loop
    if loop.last is None:
        loop = tracer.latest_loop or loop
    if readings and loop.captured is None:
        tracer.log.append(LoopEvent(events.VALUES, (readings, loop.marked), loop))


@never_compile
def _record(values: Mapping[str, Any]) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"record() accepts a mapping of names to numbers, not {type(values).__name__}")
    try:
        if (tracer := active()) is None:
            return
        if len(values) > MAX_NAMES:
            warn_once("a step keeps the first %d names that record() is given", MAX_NAMES)
        readings = {}
        for key, value in values.items():
            if isinstance(key, str) and (reading := read_later(value)) is not None:
                readings[_KNOWN.get(key) or clean_text(f"{names.RECORDED}.{key}", MAX_NAME)] = reading
            elif value is not None:
                _warn_of(key, value)
        log_values(tracer, readings)
    except Exception:
        report_fault("recording values")


def _warn_of(key: object, value: object) -> None:
    if not isinstance(key, str):
        warn_once("record() leaves out a name of type %s: names are text", type(key).__name__)
    elif this_thread.loop.captured is None:
        message = "record() leaves out %r: this %s is not one number that can be read without waiting"
        warn_once(message, key, type(value).__name__)
