"""A process's timing table, and how it is shown."""

from __future__ import annotations

import html
from collections.abc import Iterator
from dataclasses import dataclass, replace

from otel_torch._common.names import Generation, Kind, Phase
from otel_torch._common.step_work import describe_rates

_MAX_PRINTED_ROWS = 30
_NO_SPAN = "(outside any span)"
_UNSUPPORTED_NOTE = (
    "otel-torch cannot time this accelerator. A row shows how long the host took to launch work or wait for "
    "it, so the time of one phase can appear in a later one."
)
EXPECTED = (Kind.STEP, Phase.DATA, Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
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


@dataclass(frozen=True, repr=False)
class Summary:
    """One process's timing table. A row's share is of `training_ms`, or without steps of `run_ms`."""

    rank: int = 0
    run_ms: float = 0.0
    no_span_ms: float = 0.0
    rows: tuple[Row, ...] = ()
    # True if work ran on an accelerator that we cannot time, so that the rows show launches and waits.
    unsupported_accelerator: bool = False
    # From the first step's start to the end of the last step or evaluation.
    training_ms: float | None = None
    # This rank's own. None is unknown.
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None
    # The RPCs that this process made, with a row for each worker that it called.
    remote_calls: tuple[Row, ...] = ()

    def as_dict(self) -> dict[str, float]:
        """Flat, as in `{"forward/mean_ms": 1.2}`. What was never seen has no keys."""
        flat: dict[str, float] = {}
        for row in (*self.rows, *(replace(row, name=f"rpc/{row.name}") for row in self.remote_calls)):
            # MLflow takes only these characters in a metric's name.
            name = "".join(c if c.isalnum() or c in "_-./ " else "_" for c in row.name)
            flat |= {f"{name}/{key}": v for key, v in vars(row).items() if key != "name" and v is not None}
        if self._has_steps():
            flat["no_span/total_ms"] = self.no_span_ms
            whole_ms = self.training_ms or self.run_ms
            flat["no_span/share"] = self.no_span_ms / whole_ms if whole_ms else 0.0
        rates = {"samples_per_s": self.samples_per_s, "tokens_per_s": self.tokens_per_s, "mfu": self.mfu}
        return flat | {f"throughput/{key}": rate for key, rate in rates.items() if rate is not None}

    def __repr__(self) -> str:
        table = list(self._cells())
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = (
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in table
        )
        return "\n".join([self._title(), *lines, *self._notes()])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th style="text-align:left;white-space:pre">{html.escape(name)}</th>'
            f"<td>{'</td><td>'.join(cells)}</td></tr>"
            for name, *cells in self._cells()
        )
        notes = "".join(f"<p>{note}</p>" for note in self._notes())
        return f"<table><caption>{self._title()}</caption>{rows}</table>{notes}"

    def _notes(self) -> list[str]:
        notes = [_UNSUPPORTED_NOTE] if self.unsupported_accelerator else []
        if self.training_ms is not None:
            rates = describe_rates(self.samples_per_s, self.tokens_per_s, self.mfu)
            notes.insert(
                0, f"Shares are of {self.training_ms / 1e3:,.2f} s of training. On this rank: {rates}."
            )
        return notes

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
        only_generates = self.training_ms is None and any(row.name == Generation.GENERATE for row in rows)
        for name in EXPECTED:
            family = [row for row in rows if name in (row.name, row.name.partition("/")[0])]
            yield from (line(*_row_cells(row)) for row in family)
            if not (family or only_generates):
                yield line(name, "not seen")
        yield from (line(*_row_cells(row)) for row in rows if row.name.partition("/")[0] not in EXPECTED)
        if len(self.rows) > len(rows):
            yield line(f"({len(self.rows) - len(rows)} more in as_dict)")
        if self._has_steps():
            total, share = f"{self.no_span_ms:,.1f}", f"{self.as_dict()['no_span/share']:.1%}"
            yield line(_NO_SPAN, "", total, total, "", "", "", share)
        if self.remote_calls:
            yield line("remote calls by node")
        for row in self.remote_calls[:_MAX_PRINTED_ROWS]:
            yield line(*_row_cells(replace(row, name=f"  {row.name}")))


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
