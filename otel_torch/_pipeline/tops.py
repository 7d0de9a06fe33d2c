"""Dresses a process's topmost span in each trace, and makes the root that ranks share."""

from __future__ import annotations

import os
from dataclasses import replace

from opentelemetry.trace import SpanContext, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_torch import _names
from otel_torch._finished import Link, Site, Source, SpanData
from otel_torch._names import Kind
from otel_torch._tracing import ids
from otel_torch._tracing.records import Record, Trace, nearest_record
from otel_torch._tracing.stretch import Stretch
from otel_torch._tracing.tracer import Tracer

_IDENTITY = (_names.RUN_ID, _names.RUN_ATTEMPT, _names.WORLD_SIZE, _names.LOCAL_RANK, _names.NODE_RANK)
# Past this, a name for each rank would swamp the backends' lists of operations.
_MAX_NAMED_RANKS = 256
_MAX_CACHED_SITES = 1024


class Tops:
    """For one `Source`."""

    def __init__(self, tracer: Tracer, source: Source) -> None:
        self.source = source
        self._tracer = tracer
        self._identity = identity = {name: source.resource[name] for name in _IDENTITY}
        self._sites: dict[Site, Site] = {}
        self._launcher = _launcher_link()

        settings = tracer.settings
        position, peers = tracer.identity.peers
        self.group, place = divmod(position, settings.ranks_per_trace)
        self._groups = -(-peers // settings.ranks_per_trace)
        self.sends_root = place == 0
        self.ranks_in_trace = min(peers, settings.ranks_per_trace)

        self._name = f"rank {source.rank}" if source.world_size <= _MAX_NAMED_RANKS else "rank"
        self._sampling = {_names.SAMPLE_EVERY: settings.sample_every} if settings.sample_every > 1 else {}
        self._roots = {kind: Site(kind, kind, identity) for kind in (Kind.STEP, Kind.EVAL, Kind.OTHER)}
        self._ranks: dict[tuple[str | None, tuple[int, ...]], Site] = {}

    def identify(self, record: Record) -> None:
        """Give a topmost span the attributes that say which run and process it is from."""
        site = self._sites.get(record.site)
        if site is None:
            if len(self._sites) >= _MAX_CACHED_SITES:
                self._sites.clear()
            site = replace(record.site, attributes={**self._identity, **record.site.attributes})
            self._sites[record.site] = site
        record.site = site

    def make_rank(self, trace: Trace, top: Record) -> None:
        assert trace.kind is not None
        top.site = self._ranks.get((trace.kind, trace.batch_shape)) or self._rank_site(trace)
        top.parent_id = ids.root_span_id(trace.trace_id)
        if trace.linked or self._launcher:
            top.links = [*top.links, *self._links(trace), *self._launcher]
            # Or each step would keep the one before it alive.
            trace.linked = ()

    def root(self, trace: Trace, top: Record) -> SpanData:
        assert trace.kind is not None
        root = SpanData(self._roots[trace.kind], top.parent_id)
        root.start, root.end = top.start, top.end
        if top.stream is not None:
            root.stream, root.host_start, root.host_end = top.stream, top.host_start, top.host_end
        root.status, root.status_message = top.status, top.status_message
        root.links = top.links if self._groups <= 1 else [*top.links, *self._neighbours(trace)]
        return root

    def _rank_site(self, trace: Trace) -> Site:
        """A run has few batch shapes, so they go with what encoders cache."""
        attributes = {**self._identity, **self._sampling, _names.PASS: str(trace.kind)}
        if trace.batch_shape:
            attributes[_names.BATCH_SHAPE] = tuple(map(int, trace.batch_shape))
        if len(self._ranks) >= _MAX_CACHED_SITES:
            self._ranks.clear()
        site = self._ranks[trace.kind, trace.batch_shape] = Site(self._name, Kind.RANK, attributes)
        return site

    def _links(self, trace: Trace) -> list[Link]:
        links = []
        for linked in trace.linked:
            if isinstance(linked, Stretch):
                linked = nearest_record(linked)
            context = (
                self._tracer.context_of(linked, by_pipeline=True) if isinstance(linked, Record) else linked
            )
            if isinstance(context, SpanContext) and context.trace_id != trace.trace_id:
                links.append(Link(context.trace_id, context.span_id, {}))
        return links

    def _neighbours(self, trace: Trace) -> list[Link]:
        """The first of a step's traces and the next, so that all can be reached whatever their number."""
        assert trace.key is not None
        groups = sorted({0, (self.group + 1) % self._groups} - {self.group})
        trace_ids = (ids.shared_trace_id(self._tracer.identity.seed, trace.key, group) for group in groups)
        return [Link(trace_id, ids.root_span_id(trace_id), {}) for trace_id in trace_ids]


def _launcher_link() -> list[Link]:
    carrier = {"traceparent": os.environ.get("TRACEPARENT", "").strip()}
    context = get_current_span(TraceContextTextMapPropagator().extract(carrier)).get_span_context()
    return [Link(context.trace_id, context.span_id, {})] if context.is_valid else []
