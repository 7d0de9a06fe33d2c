"""Reads back what `report --parquet` wrote."""

from __future__ import annotations

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from otel_torch._report.readers.columns import as_type
from otel_torch._report.readers.errors import SourceError, no_such_run
from otel_torch._report.spans import FILES_REMOVED, MAX_RANKS, RESOURCE, SCHEMA

_MAY_BE_NULL = ("step", "error", "node_id")


def is_parquet(path: Path) -> bool:
    try:
        # Opening a pipe would take data from it.
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) == b"PAR1"
    except OSError:
        return False


def read_parquet(path: Path, run_id: str | None) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            if missing := [name for name in SCHEMA.names if name not in file.schema_arrow.names]:
                raise _unusable(path, f"not from `report --parquet`: it has no column {missing[0]!r}")
            saved = file.metadata.metadata or {}
            removed, resource = (
                json.loads(saved.get(FILES_REMOVED, "[]")),
                json.loads(saved.get(RESOURCE, "{}")),
            )
            schema = SCHEMA.with_metadata(
                {FILES_REMOVED: json.dumps(list(removed)), RESOURCE: json.dumps(dict(resource))}
            )
            groups = (file.read_row_group(index, SCHEMA.names) for index in range(file.num_row_groups))
            batches = [_conformed(path, batch) for group in groups for batch in group.to_batches()]
    except (pa.ArrowException, OSError, ValueError, TypeError, AttributeError) as error:
        raise _unusable(path, f"damaged Parquet ({error})") from None
    table = pa.Table.from_batches(batches, schema)
    runs = pc.unique(table["run_id"].cast(pa.string())).to_pylist()
    if run_id is not None and run_id not in runs:
        raise SourceError(path, no_such_run(run_id, runs))
    if len(runs) != 1:
        raise _unusable(path, f"it holds {len(runs)} runs, where `report --parquet` writes one")
    for place, name in enumerate(SCHEMA.names[:-1]):
        table = table.set_column(place, name, table[name].combine_chunks())
    return table


def _conformed(path: Path, batch: pa.RecordBatch) -> pa.RecordBatch:
    """Another tool may have saved the file again, with other types."""
    for name in SCHEMA.names:
        if batch[name].null_count and name not in _MAY_BE_NULL:
            raise _unusable(path, f"the column {name!r} has empty cells")
    columns = {field.name: as_type(batch[field.name], field.type) for field in SCHEMA}
    for name, low, high in (("rank", 0, MAX_RANKS - 1), ("world_size", 1, MAX_RANKS)):
        if pc.any(pc.or_(pc.less(columns[name], low), pc.greater(columns[name], high))).as_py():
            raise _unusable(path, f"a {name} is not between {low} and {high}")
    if pc.any(pc.greater(columns["start_ns"], columns["end_ns"])).as_py():
        raise _unusable(path, "a span has impossible times")
    return pa.record_batch(list(columns.values()), SCHEMA)


def _unusable(path: Path, cause: str) -> SourceError:
    return SourceError(path, f"{cause}; write it again with `otel-torch report TRACES --parquet FILE`")
