"""Says on a process's topmost span in each trace whose it is, and makes the root that ranks share."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import replace

from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_torch._common import names
from otel_torch._common.names import Kind
from otel_torch._common.spans import FinishedSpan, Link, ProcessResource, SpanTemplate, Value
from otel_torch._recording.live_span import Trace
from otel_torch._recording.tracer import Tracer
from otel_torch._steps.ids import root_span_id, shared_trace_id

_IDENTITY = (names.RUN_ID, names.RUN_ATTEMPT, names.WORLD_SIZE, names.LOCAL_RANK, names.NODE_RANK)
# Past this, a name for each rank would swamp the backends' lists of operations.
_MAX_NAMED_RANKS = 256
_MAX_CACHED_TEMPLATES = 1024

# A step's attributes that most steps have in common, such as its batch's size, in a form that can be hashed.
Described = tuple[tuple[str, Value], ...]


class LocalRoots:
    """For one `ProcessResource`. Templates are cached, because encoders cache their bytes by identity."""

    def __init__(self, tracer: Tracer, source: ProcessResource) -> None:
        self.source = source
        self._seed = tracer.identity.seed
        self._identity = identity = {name: source.resource[name] for name in _IDENTITY}
        self._launcher = _launcher_link()

        settings = tracer.settings
        position, peers = tracer.identity.peers
        self.group, place = divmod(position, settings.ranks_per_trace)
        self._groups = -(-peers // settings.ranks_per_trace)
        self.sends_root = place == 0
        self.ranks_in_trace = min(peers, settings.ranks_per_trace)

        self._name = f"rank {source.rank}" if source.world_size <= _MAX_NAMED_RANKS else "rank"
        self._sampling = {names.SAMPLE_EVERY: settings.sample_every} if settings.sample_every > 1 else {}
        self._roots = {
            kind: SpanTemplate(kind, kind, identity) for kind in (Kind.STEP, Kind.EVAL, Kind.OTHER)
        }
        self.identified = functools.lru_cache(_MAX_CACHED_TEMPLATES)(self._identified)
        self._rank_template = functools.lru_cache(_MAX_CACHED_TEMPLATES)(self._new_rank_template)

    def rank_fields(
        self, trace: Trace, described: Described, links: Sequence[Link]
    ) -> tuple[SpanTemplate, int, Sequence[Link]]:
        """A rank span's template, its parent's id and its links."""
        template = self._rank_template(trace.kind, described)
        return template, root_span_id(trace.trace_id), [*links, *self._launcher] if self._launcher else links

    def shared_root(self, trace: Trace, rank: FinishedSpan) -> FinishedSpan:
        """It has the times and the status of the trace's lowest rank."""
        assert trace.kind is not None
        links = rank.links if self._groups <= 1 else [*rank.links, *self._neighbours(trace)]
        times = rank.start, rank.end, rank.stream, rank.host_start, rank.host_end
        status = rank.status, rank.status_message
        return FinishedSpan(self._roots[trace.kind], rank.parent_id, 0, *times, 0, None, (), links, *status)

    def _identified(self, template: SpanTemplate) -> SpanTemplate:
        """The same, with the attributes that say which run and process its spans are from."""
        sampling = self._sampling if template.kind in (Kind.PHASE, Kind.GENERATION) else {}
        return replace(template, attributes={**self._identity, **sampling, **template.attributes})

    def _new_rank_template(self, kind: str | None, described: Described) -> SpanTemplate:
        attributes = {**self._identity, **self._sampling, names.PASS: str(kind), **dict(described)}
        if isinstance(shape := attributes.get(names.BATCH_SHAPE), tuple):
            attributes[names.BATCH_SHAPE] = tuple(map(int, shape))  # it is torch's own kind of tuple
        return SpanTemplate(self._name, Kind.RANK, attributes)

    def _neighbours(self, trace: Trace) -> list[Link]:
        """The first of a step's traces and the next, so that all can be reached whatever their number."""
        assert trace.key is not None
        groups = sorted({0, (self.group + 1) % self._groups} - {self.group})
        trace_ids = (shared_trace_id(self._seed, trace.key, group) for group in groups)
        return [Link(trace_id, root_span_id(trace_id), {}) for trace_id in trace_ids]


def _launcher_link() -> list[Link]:
    carrier = {"traceparent": os.environ.get("TRACEPARENT", "").strip()}
    context = get_current_span(TraceContextTextMapPropagator().extract(carrier)).get_span_context()
    return [Link(context.trace_id, context.span_id, {})] if context.is_valid else []
