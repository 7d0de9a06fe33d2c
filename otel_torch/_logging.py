"""Log records that say which rank and step they come from."""

from __future__ import annotations

import logging

from opentelemetry.trace import get_current_span

from otel_torch._cluster.placement import find_placement
from otel_torch._faults import logger
from otel_torch._tracing.tracer import process

_handler: logging.Handler | None = None


class LogFilter(logging.Filter):
    """Adds `rank`, `step`, `trace_id` and `span_id` to each record, for a handler's format.

    Outside a step, `step` is "-"; outside every span, so are the ids.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        context = get_current_span().get_span_context()
        trace = process.tracer.by_id.get(context.trace_id) if process.tracer else None
        record.rank = _rank()
        record.step = "-" if trace is None or trace.number is None else trace.number
        record.trace_id = f"{context.trace_id:032x}" if context.is_valid else "-"
        record.span_id = f"{context.span_id:016x}" if context.is_valid else "-"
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


def _add_rank(record: logging.LogRecord) -> bool:
    record.rank = _rank()
    return True


def _rank() -> int:
    tracer = process.tracer
    return tracer.identity.source().rank if tracer and tracer.identity.settled else find_placement().rank
