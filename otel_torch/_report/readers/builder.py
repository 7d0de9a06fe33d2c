"""Gathers spans from documents of any form, and makes the table of one run."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from otel_torch._common import names
from otel_torch._report.model import Note
from otel_torch._report.readers.batches import Batch
from otel_torch._report.readers.columns import Numbers, Texts, text_array
from otel_torch._report.readers.errors import GIVE_THE_TRACES, NO_STEPS, SourceError, no_such_run
from otel_torch._report.readers.formats import SHAPE_ERRORS, shape_problem
from otel_torch._report.readers.otlp import OtlpSpan, resource_attributes, spans_by_resource
from otel_torch._report.readers.selection import first_copies, name_the_unnamed
from otel_torch._report.render.wording import counted
from otel_torch._report.spans import FILES_REMOVED, MAX_RANKS, RESOURCE, SCHEMA, Labels, whole_number

UNNAMED = "unnamed"
# Large enough that numpy's fixed costs vanish, and small enough to stay in the processor's cache.
_BATCH_SPANS = 8000


class Process(NamedTuple):
    run_id: str
    attempt: str
    world_size: int
    machine: str


class _Part(NamedTuple):
    """The spans that one resource sent in one document."""

    spans: list[OtlpSpan]
    resource: Mapping[str, Any]
    process: int
    source: Path | str
    line: int | None


class TableBuilder:
    """Spans without `torch.kind` are another library's, and are only counted."""

    def __init__(self, run_id: str | None = None, steps: range | None = None) -> None:
        self.run_id, self.steps = run_id, steps
        self.clear()

    def clear(self) -> None:
        self.problems: list[SourceError] = []
        self.notes: list[Note] = []
        self.runs_passed_over: set[str] = set()
        self.sources_after_a_removal: set[Path | str] = set()
        self.seen = self.kept = self.foreign = self.outside_steps = 0
        self._processes: dict[Process, int] = {}
        self._resources: dict[int, Mapping[str, Any]] = {}  # by process, the first that it sent
        self._ends: dict[str, int] = {}  # by run, when its last span ended
        self._lost_files: set[str] = set()  # attempts
        self._pending: list[_Part] = []
        self._pending_spans = 0
        self._numbers: dict[str, Numbers] = {}
        self._texts: dict[str, Texts] = defaultdict(Texts)
        self._attributes: list[pa.MapArray] = []

    def add(self, value: Any, source: Path | str, line: int | None = None) -> None:
        """Keeps every sound span. What is wrong goes to `problems`, at the latest with `flush`."""
        causes: list[str] = []
        try:
            for resource, spans in spans_by_resource(value, causes.append):
                attributes = resource_attributes(resource)
                process = _process_of(attributes)
                if self.run_id is not None and process.run_id not in (self.run_id, UNNAMED):
                    self.runs_passed_over.add(process.run_id)
                    continue
                if source in self.sources_after_a_removal:
                    self._lost_files.add(process.attempt)
                self.seen += len(spans)
                for first in range(0, len(spans), _BATCH_SPANS):
                    some = spans[first : first + _BATCH_SPANS]
                    self._pending.append(_Part(some, attributes, self._code(process), source, line))
                    self._pending_spans += len(some)
                    if self._pending_spans >= _BATCH_SPANS:
                        self.flush()
        except SHAPE_ERRORS as error:
            causes.append(shape_problem(error))
        self.problems += [SourceError(source, cause, line) for cause in causes[:1]]

    def flush(self) -> None:
        parts, self._pending, self._pending_spans = self._pending, [], 0
        if not parts:
            return
        batch = Batch([span for part in parts for span in part.spans])
        part_of = np.repeat(np.arange(len(parts)), [len(part.spans) for part in parts])
        kept = batch.ours.copy()
        causes: dict[tuple[Path | str, int | None], str] = {}
        for place, cause in sorted(batch.problems.items()):
            kept[place] = False
            causes.setdefault((parts[part_of[place]].source, parts[part_of[place]].line), cause)
        self.problems += [SourceError(source, cause, line) for (source, line), cause in causes.items()]
        self.foreign += int((~batch.ours).sum())
        if self.steps is not None:
            outside = batch.has_step & ((batch.step < self.steps.start) | (batch.step >= self.steps.stop))
            outside &= ~batch.kind.among(names.Kind.PROCESS)
            self.outside_steps += int((outside & kept).sum())
            kept &= ~outside
        if not kept.any():
            return
        process = np.array([part.process for part in parts], np.int32)[part_of]
        # An application's provider has its own resource, so only topmost spans name the run.
        unnamed = np.array([names.RUN_ID not in part.resource for part in parts])[part_of]
        for place, identity in batch.identities(np.flatnonzero(kept & unnamed)) if unnamed.any() else ():
            process[place] = self._code(_process_of({**parts[part_of[place]].resource, **identity}))
        known = list(self._processes)
        for code in np.unique(process[kept]).tolist():
            self._resources.setdefault(code, parts[part_of[(process == code).argmax()]].resource)
            end = int(batch.end[kept & (process == code)].max())
            self._ends[known[code].run_id] = max(end, self._ends.get(known[code].run_id, 0))
        for name, numbers in {**batch.numbers(kept), "process": process[kept]}.items():
            self._numbers.setdefault(name, Numbers(numbers.dtype)).extend(numbers)
        for name, texts in batch.texts(kept).items():
            self._texts[name].extend(texts)
        self._attributes.append(batch.attributes(kept))
        self.kept += int(kept.sum())

    def newest_run(self) -> tuple[int, str] | None:
        """When the last span ended, and its run."""
        self.flush()
        return max(((end, run) for run, end in self._ends.items() if run != UNNAMED), default=None)

    def finish(self, source: str) -> pa.Table:
        """The run that was asked for, or the newest. Raises `SourceError` if there is none."""
        self.flush()
        run_id = self._choose_run(source)
        known, dictionaries = list(self._processes), {}
        arrays = {name: self._numbers.pop(name).finish() for name in list(self._numbers)}
        for name in list(self._texts):
            arrays[name], dictionaries[name] = self._texts.pop(name).finish()
        if UNNAMED in self._ends and run_id != UNNAMED:
            named = np.array([each.run_id != UNNAMED for each in known])[arrays["process"]]
            arrays["process"] = name_the_unnamed(
                named, *(arrays[n] for n in ("process", "trace_id", "rank", "start_ns"))
            )
        kept = np.array([each.run_id == run_id for each in known])[arrays["process"]]
        kept &= first_copies(arrays["trace_id"], arrays["rank"], arrays["span_id"])
        columns = {"attributes": pa.chunked_array(self._attributes)}
        if not kept.all():
            columns["attributes"] = columns["attributes"].filter(kept)
            for name in arrays:
                arrays[name] = arrays[name][kept]
        process = arrays.pop("process")
        nulls = {
            "step": ~arrays.pop("has_step"),
            "error": arrays["error"] < 0,
            "node_id": arrays["node_id"] < 0,
        }
        for name, array in arrays.items():
            columns[name] = pa.array(array, mask=nulls.get(name))
            if name in dictionaries:
                columns[name] = pa.DictionaryArray.from_arrays(columns[name], dictionaries[name])
        for name in ("run_id", "attempt", "machine"):
            columns[name] = text_array(Labels(process, [getattr(each, name) for each in known]))
        columns["world_size"] = np.array([each.world_size for each in known], np.int32)[process]
        latest = self._resources[int(process[arrays["start_ns"].argmax()])]
        metadata = {FILES_REMOVED: json.dumps(sorted(self._lost_files)), RESOURCE: json.dumps(latest)}
        return pa.table([columns[name] for name in SCHEMA.names], SCHEMA.with_metadata(metadata))

    def _code(self, process: Process) -> int:
        return self._processes.setdefault(process, len(self._processes))

    def _choose_run(self, source: str) -> str:
        found = sorted(self._ends, key=lambda run: (run != UNNAMED, self._ends[run]), reverse=True)
        others = [*found, *sorted(self.runs_passed_over - set(found))]
        if self.run_id in found or (self.run_id is None and found):
            chosen = self.run_id or found[0]
            if others := [run_id for run_id in others if run_id not in (chosen, UNNAMED)]:
                self.notes.append(Note("other_runs", {"runs": others}))
            return chosen
        if self.outside_steps:
            raise SourceError(source, NO_STEPS)
        if others:
            raise SourceError(source, no_such_run(self.run_id, others))
        cause = "no spans from otel-torch" if self.run_id is None else f"no run is named {self.run_id!r}"
        only = f", only {counted(self.foreign, 'other span')}" if self.foreign else ""
        raise SourceError(source, f"{cause}{only}; {GIVE_THE_TRACES}")


def newest_run(values: Iterable[Any]) -> tuple[int, str] | None:
    """When the newest of our spans in a sample ended, and its run. Damage is left for the real reading."""
    sample = TableBuilder()
    for value in values:
        sample.add(value, "")
    return sample.newest_run()


def _process_of(attributes: Mapping[str, Any]) -> Process:
    host, node = attributes.get("host.name"), attributes.get(names.NODE_RANK, 0)
    return Process(
        str(attributes.get(names.RUN_ID, UNNAMED)),
        str(attributes.get(names.RUN_ATTEMPT, "")),
        max(1, min(whole_number(attributes.get(names.WORLD_SIZE)) or 1, MAX_RANKS)),
        f"node {node}" if host is None else str(host),
    )
