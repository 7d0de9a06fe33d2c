"""Asks an SDK sampler once for each trace, so that a step is kept or dropped whole.

Any thread may ask. The sampler is told only what all ranks share, so a sampler that uses the trace id makes
the same decision on every rank.
"""

from __future__ import annotations

import os
from collections import OrderedDict
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import sampling

from otel_torch._common.faults import warn_once
from otel_torch._common.names import Kind
from otel_torch._common.spans import Batch

_REMEMBERED_TRACES = 8192


class TraceSampler:
    def __init__(self, sampler: sampling.Sampler) -> None:
        self._sampler = sampler
        self._decisions: OrderedDict[int, bool] = OrderedDict()

    def keeps(self, trace_id: int, parent_sampled: bool | None, name: str = Kind.STEP) -> bool:
        if (decision := self._decisions.get(trace_id)) is None:
            parent = Context() if parent_sampled is None else parent_context(trace_id, 1, parent_sampled)
            result = self._sampler.should_sample(parent, trace_id, name, trace.SpanKind.INTERNAL, {}, ())
            decision = self._decisions.setdefault(
                trace_id, result.decision is sampling.Decision.RECORD_AND_SAMPLE
            )
            if len(self._decisions) > _REMEMBERED_TRACES:
                self._decisions.popitem(last=False)
        return decision

    def keeps_batch(self, batch: Batch) -> bool:
        name = batch.spans[-1].template.name if batch.step is None else Kind.STEP
        return self.keeps(batch.trace_id, batch.parent_sampled, name)


def parent_context(trace_id: int, span_id: int, sampled: bool) -> Context:
    parent = trace.SpanContext(trace_id, span_id, is_remote=False, trace_flags=trace.TraceFlags(sampled))
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())


def sampler_from_environment() -> TraceSampler | None:
    if not (name := os.environ.get("OTEL_TRACES_SAMPLER", "").strip()):
        return None
    argument = os.environ.get("OTEL_TRACES_SAMPLER_ARG", "").strip()
    base = name.lower().removeprefix("parentbased_")
    sampler: sampling.Sampler
    if base == "traceidratio":
        sampler = sampling.TraceIdRatioBased(_ratio(argument))
    elif base in ("always_on", "always_off"):
        sampler = sampling.ALWAYS_ON if base == "always_on" else sampling.ALWAYS_OFF
    else:
        try:
            (entry,) = entry_points(group="opentelemetry_traces_sampler", name=name)
            return TraceSampler(entry.load()(argument or None))
        except Exception:
            warn_once(
                "OTEL_TRACES_SAMPLER accepts always_on, always_off or traceidratio, each also after "
                "parentbased_, or an installed sampler that loads, not %r; ignoring it",
                name,
            )
            return None
    return TraceSampler(sampler if base == name.lower() else sampling.ParentBased(sampler))


def _ratio(argument: str) -> float:
    try:
        if 0 <= (ratio := float(argument or 1)) <= 1:
            return ratio
    except ValueError:
        pass
    warn_once("OTEL_TRACES_SAMPLER_ARG accepts a number from 0 to 1, not %r; ignoring it", argument)
    return 1
