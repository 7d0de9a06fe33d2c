"""Trace ids, span ids and sampling decisions. No id comes from `random`'s own stream, which is the user's."""

from __future__ import annotations

import itertools
import random
from collections import OrderedDict
from collections.abc import Callable
from hashlib import blake2b

from opentelemetry.trace import SpanContext, TraceFlags

from otel_torch._common.names import Kind
from otel_torch._recording.live_span import Trace, TraceKey
from otel_torch._recording.tracer import Tracer

# Rare, and what a report needs to explain the steps around them.
_ALWAYS_SAMPLED = (Kind.RANK, Kind.SETUP, Kind.PAUSE, Kind.STALL, Kind.UNSAMPLED)
# Far more than are ever open at once.
_REMEMBERED_TRACES = 1024


def shared_trace_id(seed: str, key: TraceKey, group: int) -> int:
    """The id that every rank in `group` derives for the step or evaluation `key`, with no message."""
    return int.from_bytes(blake2b(f"{seed}/{key}/{group}".encode(), digest_size=16).digest(), "big") or 1


def root_span_id(trace_id: int) -> int:
    """The id of a shared trace's root, which only the trace's lowest rank sends."""
    return trace_id >> 64 or 1


class TraceIds:
    """Any thread may ask. The first answer about a trace is stored on it, and holds."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._random = random.Random()
        # They count up from a random place, far enough from every other process's never to meet it.
        self.span_ids = itertools.count(self._random.getrandbits(63) + 1)
        # Whether any destination's sampler keeps a trace.
        self.destinations_sample: Callable[[int, bool | None], bool] = lambda *_: True
        self._other_traces = itertools.count()
        # Lets our spans under another library's find their way back to the trace above both.
        self._by_id: OrderedDict[int, Trace] = OrderedDict()

    def find(self, trace_id: int) -> Trace | None:
        return self._by_id.get(trace_id)

    def remember(self, trace: Trace) -> None:
        self._by_id[self.trace_id(trace)] = trace
        if len(self._by_id) > _REMEMBERED_TRACES:
            self._by_id.popitem(last=False)

    def trace_id(self, trace: Trace, group: int | None = None) -> int:
        """`group` says which of a step's traces this rank is in, for a caller that knows."""
        if not trace.trace_id:
            if trace.remote_parent is not None:
                trace_id = trace.remote_parent.trace_id
            elif trace.key is None:
                trace_id = self._random.getrandbits(128) or 1
            else:
                identity = self._tracer.identity
                if group is None:
                    group = identity.peers[0] // self._tracer.settings.ranks_per_trace
                trace_id = shared_trace_id(identity.seed, trace.key, group)
            trace.trace_id = trace.trace_id or trace_id
        return trace.trace_id

    def is_sampled(self, trace: Trace) -> bool:
        """Steps go by their number, so that every rank keeps the same ones with no message."""
        if trace.sampled is None:
            every = self._tracer.settings.sample_every
            if trace.remote_parent is not None:
                sampled = trace.remote_parent.trace_flags.sampled
            elif trace.number is not None:
                sampled = trace.number % every == 0
            else:
                is_always = every == 1 or trace.local_root_kind in _ALWAYS_SAMPLED
                sampled = is_always or next(self._other_traces) % every == 0
            trace.sampled = sampled if trace.sampled is None else trace.sampled
        return trace.sampled

    def context(self, trace: Trace, span_id: int) -> SpanContext:
        """The ids to hand to somebody else, with the sampling decision."""
        self.remember(trace)
        remote = trace.remote_parent
        sampled = self.is_sampled(trace) and self.destinations_sample(
            trace.trace_id, remote.trace_flags.sampled if remote else None
        )
        flags = TraceFlags(TraceFlags.SAMPLED if sampled else TraceFlags.DEFAULT)
        return SpanContext(trace.trace_id, span_id, False, flags, remote.trace_state if remote else None)
