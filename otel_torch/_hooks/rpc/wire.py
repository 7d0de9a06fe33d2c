"""The context that travels with a call, after the end of its pickle.

An unpickler stops at that end, so a callee without this package runs the call as if nothing followed.

    pickle | W3C traceparent | JSON: [the call, W3C tracestate, W3C baggage] | length of those two | magic
"""

from __future__ import annotations

import functools
import json
import re
from typing import NamedTuple

from opentelemetry import baggage
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext, TraceFlags, TraceState

from otel_torch._common.attributes import MAX_NAME, clean_text
from otel_torch._common.faults import warn_once
from otel_torch._hooks.rpc.calls import MAX_PATH, Call

# No pickle ends like this: its last byte is always a full stop.
_MAGIC = b"otel-torch/1"
_LENGTH_BYTES = 4
_FOOTER_BYTES = _LENGTH_BYTES + len(_MAGIC)
_TRACEPARENT = re.compile(rb"00-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})")
# W3C's limit.
_MAX_BAGGAGE = 8192
# Room for all that we send, even with every character of the names escaped.
_MAX_BYTES = 32_768
_MAX_DEPTH = 2**31
_BAGGAGE_KEY = next(iter(baggage.set_baggage("key", "value", Context())))
_propagator = W3CBaggagePropagator()


class Received(NamedTuple):
    call: Call
    caller: SpanContext | None
    # Holds the baggage.
    context: Context


def trailer(call: Call, span: SpanContext, context: Context) -> bytes:
    state = span.trace_state.to_header() if span.trace_state else ""
    rest = _encode(call, state, _baggage_header(context) if _BAGGAGE_KEY in context else "")
    return b"00-%032x-%016x-%02x%b" % (span.trace_id, span.span_id, span.trace_flags, rest)


def read(payload: bytes) -> Received | None:
    """None if no context follows the pickle, or one that is malformed or too large."""
    if not payload.endswith(_MAGIC):
        return None
    length = int.from_bytes(payload[-_FOOTER_BYTES : -len(_MAGIC)], "big")
    end = len(payload) - _FOOTER_BYTES
    match = _TRACEPARENT.match(payload, end - length) if length <= min(end, _MAX_BYTES) else None
    decoded = match and _decode(payload[match.end() : end])
    if match and decoded:
        call, state, context = decoded
        caller = SpanContext(int(match[1], 16), int(match[2], 16), True, TraceFlags(int(match[3], 16)), state)
        if caller.is_valid:
            return Received(call, caller, context)
    warn_once("an RPC came with a malformed or oversized trace context, which was ignored")
    return None


def _baggage_header(context: Context) -> str:
    carrier: dict[str, str] = {}
    _propagator.inject(carrier, context)
    header = carrier.get("baggage", "")
    if len(header) > _MAX_BAGGAGE:
        warn_once("baggage of more than %d bytes is not sent with RPC", _MAX_BAGGAGE)
        return ""
    return header


@functools.lru_cache(maxsize=256)
def _encode(call: Call, state: str, baggage_header: str) -> bytes:
    body = json.dumps([call, state, baggage_header], separators=(",", ":")).encode()
    traceparent_bytes = 55
    return body + (traceparent_bytes + len(body)).to_bytes(_LENGTH_BYTES, "big") + _MAGIC


@functools.lru_cache(maxsize=256)
def _decode(body: bytes) -> tuple[Call, TraceState, Context] | None:
    try:
        (*names, path, depth), state, baggage_header = json.loads(body)
        if not all(type(text) is str for text in (*names, path, state, baggage_header)):
            return None
        if type(depth) is not int or not 0 <= depth < _MAX_DEPTH or len(path) > MAX_PATH:
            return None
        mode, method, caller, callee = (clean_text(name, MAX_NAME) for name in names)
    except (TypeError, ValueError, RecursionError):
        return None
    context = _propagator.extract({"baggage": baggage_header}, Context())
    return (
        Call(mode, method, caller, callee, clean_text(path), depth),
        TraceState.from_header([state]),
        context,
    )
