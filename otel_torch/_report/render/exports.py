"""The tables that people take away: steps as Arrow or CSV, and spans as Parquet."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from otel_torch._report.analysis.overview import phase_columns
from otel_torch._report.model import COMMUNICATION_COLUMN, MS, PAUSE, WAITING_COLUMN, Run
from otel_torch._report.spans import PLAIN_SCHEMA, Labels

# A spreadsheet takes a cell that begins with one of these for a formula.
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")
_ROW_GROUP = 2**17


def steps_table(run: Run) -> pa.Table:
    """A row for each rank and exported step."""
    part, steps, spans = run.rank_steps, run.steps, run.spans
    rows = np.flatnonzero(steps.exported[part.step])
    step, tops, times = part.step[rows], part.span[rows], part.times[rows] / MS
    first = {
        "step": steps.number[step],
        "rank": part.rank[rows],
        "duration_ms": (part.end - part.start)[rows] / MS,
    }
    last = {
        "paused_ms": times[:, run.columns(PAUSE)].sum(axis=1),
        "waiting_ms": times[:, WAITING_COLUMN],
        "communication_ms": times[:, COMMUNICATION_COLUMN],
        "warm_up": steps.warm_up[step],
        "attempt": steps.attempt[step] + 1,
        "start": pa.array((part.start[rows] - run.offset_of(tops)) // 1000, pa.timestamp("us", "UTC")),
        "machine": _texts(spans.machine.take(tops)),
        "trace_id": _texts(spans.trace.take(tops)),
    }
    phases: dict[str, pa.Array] = {}
    for phase, column in phase_columns(run).items():
        name = f"{phase}_ms"
        while name in first or name in last or name in phases:
            name = f"span_{name}"
        unseen = pa.nulls(len(rows), pa.float64())
        phases[name] = unseen if column is None else pa.array(times[:, column], mask=~part.seen[rows, column])
    return pa.table({**first, **phases, **last})


def write_csv(path: Path, run: Run) -> None:
    table = steps_table(run)
    machines = run.spans.machine.take(run.rank_steps.span[run.steps.exported[run.rank_steps.step]])
    guarded = _texts(Labels(machines.codes, [*map(_as_text, machines.values)]))
    table = table.set_column(table.column_names.index("machine"), "machine", guarded)
    with path.open("wb") as file:
        pyarrow.csv.write_csv(table.rename_columns([*map(_as_text, table.column_names)]), file)


def write_parquet(path: Path, spans: pa.Table) -> None:
    """Text goes out plain, since an Arrow dictionary would be repeated in every row group."""
    schema = PLAIN_SCHEMA.with_metadata(spans.schema.metadata)
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for first in range(0, len(spans), _ROW_GROUP):
            writer.write_table(spans.slice(first, _ROW_GROUP).cast(schema))


def _texts(labels: Labels) -> pa.Array:
    return pa.array(labels.values, pa.string()).take(labels.codes)


def _as_text(cell: str) -> str:
    return f"'{cell}" if cell.startswith(_FORMULA) or cell.lstrip().startswith(_FORMULA) else cell
