"""A process's timing table, added up from every finished span in constant memory."""

from __future__ import annotations

import html
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from math import exp, log

from otel_torch import _names
from otel_torch._finished import Batch, Site
from otel_torch._names import Kind, Phase

# Durations fall in bins 2% wide, so a quantile is within 1%, and a row never has more than 2,000 bins.
_BINS_PER_E = 1 / log(1.02)
_BINNED_AT_ONCE = 512
# Names that hold a counter or an id must not grow the table for ever.
_MAX_ROWS = 500
_OVERFLOW = "(other names)"
_MAX_PRINTED_ROWS = 30
_NO_SPAN = "(in no span)"
_EXPECTED = (Kind.STEP, Phase.DATA, Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
_HEADER = ("span", "calls", "total ms", "self ms", "mean ms", "p50 ms", "p99 ms", "share", "host ms")


@dataclass(frozen=True)
class Row:
    """Times are on each span's own clock. `host_ms` is the host's total, where that clock is a device's."""

    name: str
    calls: int
    total_ms: float
    self_ms: float
    mean_ms: float
    p50_ms: float
    p99_ms: float
    share: float
    host_ms: float | None


class _Tally:
    def __init__(self) -> None:
        self.calls = self.total_ns = self.children_ns = self.host_less_device_ns = 0
        self.on_device = self.is_rank = False
        self.unbinned: list[int] = []
        self.bins: Counter[int] = Counter()

    def bin(self) -> None:
        """In bulk, with no Python run for each duration."""
        durations, self.unbinned = self.unbinned, []
        self.calls += len(durations)
        self.total_ns += sum(durations)
        self.bins.update(map(int, map(_BINS_PER_E.__mul__, map(log, map(max, durations, repeat(1))))))

    def absorb(self, other: _Tally) -> None:
        self.calls += other.calls
        self.total_ns += other.total_ns
        self.children_ns += other.children_ns
        self.host_less_device_ns += other.host_less_device_ns
        self.on_device |= other.on_device
        self.bins.update(other.bins)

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
        self._first, self._last = 2**63, 0
        self._unbinned = 0
        self._rank = 0

    def add(self, batch: Batch) -> None:
        with self._lock:
            spans, by_site = batch.spans, self._by_site
            for span in spans:
                tally = by_site.get(span.site) or self._tally_for(span.site)
                duration = span.end - span.start
                tally.unbinned.append(duration)
                if children := span.children_ns:
                    tally.children_ns += children if children < duration else duration
                if span.stream is not None:
                    tally.on_device = True
                    tally.host_less_device_ns += span.host_end - span.host_start - duration
            self._rank = batch.source.rank
            # Parents come last, so these two have the earliest start and the latest end, or nearly.
            self._first = min(self._first, spans[0].start, spans[-1].start)
            self._last = max(self._last, spans[-1].end)
            self._unbinned += len(spans)
            if self._unbinned > _BINNED_AT_ONCE:
                self._bin()

    def _bin(self) -> None:
        self._unbinned = 0
        for tally in self._by_name.values():
            if tally.unbinned:
                tally.bin()

    def summary(self) -> Summary:
        with self._lock:
            self._bin()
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
    return _EXPECTED.index(name) if name in _EXPECTED else len(_EXPECTED)


@dataclass(frozen=True, repr=False)
class Summary:
    """One process's timing table. A row's share is of the time from its first span to its last."""

    rank: int = 0
    run_ms: float = 0.0
    no_span_ms: float = 0.0
    rows: tuple[Row, ...] = ()

    def as_dict(self) -> dict[str, float]:
        """Flat, as in `{"forward/mean_ms": 1.2}`. What was never seen has no keys."""
        flat: dict[str, float] = {}
        for row in self.rows:
            # MLflow takes only these characters in a metric's name.
            name = "".join(c if c.isalnum() or c in "_-./ " else "_" for c in row.name)
            flat |= {f"{name}/{key}": v for key, v in vars(row).items() if key != "name" and v is not None}
        if self._has_steps():
            flat["no_span/total_ms"] = self.no_span_ms
            flat["no_span/share"] = self.no_span_ms / self.run_ms if self.run_ms else 0.0
        return flat

    def __repr__(self) -> str:
        table = list(self._cells())
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = (
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in table
        )
        return "\n".join([self._title(), *lines])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th style="text-align:left;white-space:pre">{html.escape(name)}</th>'
            f"<td>{'</td><td>'.join(cells)}</td></tr>"
            for name, *cells in self._cells()
        )
        return f"<table><caption>{self._title()}</caption>{rows}</table>"

    def _has_steps(self) -> bool:
        return any(row.name in (Kind.STEP, Kind.EVAL) for row in self.rows)

    def _title(self) -> str:
        on_device = any(row.host_ms is not None for row in self.rows)
        clock = "the device's clock where the host's total is beside it" if on_device else "the host's clock"
        return f"otel-torch, rank {self.rank}: {self.run_ms / 1e3:,.2f} s traced, on {clock}"

    def _cells(self) -> Iterator[tuple[str, ...]]:
        width = len(_HEADER) - all(row.host_ms is None for row in self.rows)

        def line(*cells: str) -> tuple[str, ...]:
            return (*cells, *[""] * width)[:width]

        yield line(*_HEADER)
        rows = self.rows[:_MAX_PRINTED_ROWS]
        for name in _EXPECTED:
            family = [row for row in rows if name in (row.name, row.name.partition("/")[0])]
            yield from (line(*_row_cells(row)) for row in family) if family else [line(name, "not seen")]
        yield from (line(*_row_cells(row)) for row in rows if row.name.partition("/")[0] not in _EXPECTED)
        if len(self.rows) > len(rows):
            yield line(f"({len(self.rows) - len(rows)} more in as_dict)")
        if self._has_steps():
            total, share = f"{self.no_span_ms:,.1f}", f"{self.as_dict()['no_span/share']:.1%}"
            yield line(_NO_SPAN, "", total, total, "", "", "", share)


def _row_cells(row: Row) -> tuple[str, ...]:
    name = row.name.replace(f"{Phase.FORWARD}/", "  ", 1) if row.name.startswith(Phase.FORWARD) else row.name
    return (
        "".join(c if c.isprintable() else repr(c)[1:-1] for c in name[:60]),
        f"{row.calls:,}",
        f"{row.total_ms:,.1f}",
        f"{row.self_ms:,.1f}",
        *(f"{ms:,.3f}" for ms in (row.mean_ms, row.p50_ms, row.p99_ms)),
        f"{row.share:.1%}",
        "" if row.host_ms is None else f"{row.host_ms:,.1f}",
    )
