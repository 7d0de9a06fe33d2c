"""Adds up every finished span, in constant memory, for a process's timing table."""

from __future__ import annotations

import threading
from math import exp, log

from otel_torch import _names
from otel_torch._analysis.summary import EXPECTED, Row, Summary
from otel_torch._finished import Batch, Site, SpanData
from otel_torch._names import Kind, Phase

# Durations fall in bins 2% wide, so a quantile is within 1%, and a row never has more than 2,000 bins.
_BINS_PER_E = 1 / log(1.02)
# Names that hold a counter or an id must not grow the table for ever.
_MAX_ROWS = 500
_OVERFLOW = "(other names)"


class _Tally:
    def __init__(self) -> None:
        self.calls = self.total_ns = self.children_ns = self.host_less_device_ns = 0
        self.on_device = self.is_rank = False
        self.bins: dict[int, int] = {}

    def add(self, span: SpanData) -> None:
        duration = span.end - span.start
        self.calls += 1
        self.total_ns += duration
        index = int(_BINS_PER_E * log(duration)) if duration > 0 else 0
        self.bins[index] = self.bins.get(index, 0) + 1
        if span.children_ns:
            self.children_ns += min(span.children_ns, duration)
        if span.stream is not None:
            self.on_device = True
            self.host_less_device_ns += span.host_end - span.host_start - duration

    def absorb(self, other: _Tally) -> None:
        self.calls += other.calls
        self.total_ns += other.total_ns
        self.children_ns += other.children_ns
        self.host_less_device_ns += other.host_less_device_ns
        self.on_device |= other.on_device
        for index, count in other.bins.items():
            self.bins[index] = self.bins.get(index, 0) + count

    def row(self, name: str, run_ns: int) -> Row:
        return Row(
            name,
            self.calls,
            self.total_ns / 1e6,
            (self.total_ns - self.children_ns) / 1e6,
            self.total_ns / self.calls / 1e6,
            self._quantile_ms(0.5),
            self._quantile_ms(0.99),
            self.total_ns / max(1, run_ns),
            (self.total_ns + self.host_less_device_ns) / 1e6 if self.on_device else None,
        )

    def _quantile_ms(self, fraction: float) -> float:
        if self.calls == 1:
            return self.total_ns / 1e6
        seen = 0
        for index in sorted(self.bins):
            seen += self.bins[index]
            if seen >= fraction * self.calls:
                break
        return exp((index + 0.5) / _BINS_PER_E) / 1e6


class Totals:
    """The pipeline thread adds, and any thread may take a summary."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_name: dict[tuple[str, str], _Tally] = {}
        self._by_site: dict[Site, _Tally] = {}
        self._first, self._last = 2**63 - 1, 0
        self._rank = 0

    def add(self, batch: Batch) -> None:
        with self._lock:
            for span in batch.spans:
                tally = self._by_site.get(span.site) or self._tally_for(span.site)
                tally.add(span)
                if span.start < self._first:
                    self._first = span.start
                if span.end > self._last:
                    self._last = span.end
            self._rank = batch.source.rank

    def summary(self) -> Summary:
        with self._lock:
            run_ns = max(0, self._last - self._first)
            whole: dict[str, _Tally] = {}
            for (name, _), tally in self._by_name.items():
                whole.setdefault(name, _Tally()).absorb(tally)
            rows = []
            for name in sorted(whole, key=lambda name: (_place(name), -whole[name].total_ns)):
                rows.append(whole[name].row(name, run_ns))
                parts = [(part, t) for (of, part), t in self._by_name.items() if of == name and part]
                parts.sort(key=lambda item: -item[1].total_ns)
                rows += [tally.row(f"{name}/{part}", run_ns) for part, tally in parts]
            no_span_ns = sum(t.total_ns - t.children_ns for t in self._by_name.values() if t.is_rank)
            return Summary(self._rank, run_ns / 1e6, no_span_ns / 1e6, tuple(rows))

    def _tally_for(self, site: Site) -> _Tally:
        name, part = site.name, ""
        if site.kind == Kind.RANK:
            name = str(site.attributes[_names.PASS])
        elif site.kind == Kind.PHASE and name == Phase.FORWARD:
            part = str(site.attributes.get(_names.MODULE_CLASS, ""))
        elif site.attributes.get(_names.MODULE_PASS) == Phase.BACKWARD:
            name = f"{name} ({Phase.BACKWARD})"
        if (name, part) not in self._by_name and len(self._by_name) >= _MAX_ROWS:
            name, part = name if site.kind in (Kind.RANK, Kind.PHASE) else _OVERFLOW, ""
        if len(self._by_site) >= 4 * _MAX_ROWS:
            self._by_site.clear()
        tally = self._by_site[site] = self._by_name.setdefault((name, part), _Tally())
        tally.is_rank |= site.kind == Kind.RANK
        return tally


def _place(name: str) -> int:
    return EXPECTED.index(name) if name in EXPECTED else len(EXPECTED)
