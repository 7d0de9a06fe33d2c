"""The real OpenTelemetry context, reached with as few Python calls as possible."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from opentelemetry import context as api
from opentelemetry import trace
from opentelemetry.context import Context

SPAN_KEY: str = next(iter(trace.set_span_in_context(trace.INVALID_SPAN, Context())))

get_context: Callable[[], Context] = api.get_current
attach: Callable[[Context], Any] = api.attach
detach: Callable[[Any], None] = api.detach

# The API's functions add two Python calls each, which is a fifth of a span's cost.
_variable = getattr(getattr(api, "_RUNTIME_CONTEXT", None), "_current_context", None)
if isinstance(_variable, ContextVar):
    get_context, attach, detach = _variable.get, _variable.set, _variable.reset


def current_span() -> object:
    """What the context holds as its span: one of ours, another library's, or None."""
    return get_context().get(SPAN_KEY)
