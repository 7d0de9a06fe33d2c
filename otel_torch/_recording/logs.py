"""Log records that say which rank and step they come from."""

from __future__ import annotations

import logging

from opentelemetry.trace import get_current_span

from otel_torch._cluster.placement import find_placement
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import logger, report_fault
from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._recording.tracer import process

_UNKNOWN: dict[str, object] = dict.fromkeys(("rank", "step", "trace_id", "span_id"), "-")
_handler: logging.Handler | None = None


class LogFilter(logging.Filter):
    """Adds `rank`, `step`, `trace_id` and `span_id` to each record, for a handler's format.

    Outside a step, `step` is "-"; outside every span, so are the ids. A record keeps those that it has, from
    `extra` or from a filter on the thread that wrote it.
    """

    @never_compile
    def filter(self, record: logging.LogRecord) -> bool:
        fields = _UNKNOWN
        try:
            fields = {**_UNKNOWN, "rank": _rank(), **_whereabouts()}
        except Exception:
            reraise_interrupt()
            if record.name != logger.name:  # or the report would fail in turn
                report_fault("adding to a log record")
        for name, value in fields.items():
            vars(record).setdefault(name, value)
        return True


def log_to_stderr(level: int | None) -> None:
    """Add our handler at `level`, or with None take it away."""
    global _handler
    if _handler is not None:
        logger.removeHandler(_handler)
        logger.setLevel(logging.NOTSET)
        _handler = None
    if level is not None:
        _handler = logging.StreamHandler()
        _handler.addFilter(_add_rank)
        _handler.setFormatter(logging.Formatter("%(asctime)s [rank %(rank)s] %(levelname)s %(message)s"))
        logger.addHandler(_handler)
        logger.setLevel(level)


def _whereabouts() -> dict[str, object]:
    span, tracer = get_current_span(), process.tracer
    context, step = (span.get_span_context(), None) if tracer is None else tracer.locator.glance(span)
    if not context.is_valid:
        return {}
    ids: dict[str, object] = {"trace_id": f"{context.trace_id:032x}", "span_id": f"{context.span_id:016x}"}
    return ids if step is None else {**ids, "step": step}


def _add_rank(record: logging.LogRecord) -> bool:
    record.rank = _rank()
    return True


def _rank() -> int:
    tracer = process.tracer
    return tracer.identity.source().rank if tracer and tracer.identity.settled else find_placement().rank
