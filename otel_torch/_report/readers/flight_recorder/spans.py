"""Turns a job's dumps into spans with a stall's attributes, so that one analysis serves both."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from otel_torch._common import names, pending_calls
from otel_torch._common.pending_calls import Group, PendingCall
from otel_torch._common.user_code import is_library
from otel_torch._report.analysis.habits import early_by
from otel_torch._report.model import MS, Note
from otel_torch._report.readers.builder import TableBuilder
from otel_torch._report.readers.flight_recorder.dump import GLOO, Dump, Entry, GroupId
from otel_torch._report.readers.flight_recorder.job import DumpedJob
from otel_torch._report.readers.made_spans import span_document

RUN_ID = "flight-recorder"
_HOST = "host.name"
_LIST_CHARACTERS = 16_000
_MOST_FRAMES = 60
_LONGEST_MATCH = 8
# Clocks disagree, and a job that is killed loses its last spans.
_SLACK = 60_000 * MS

_Frame = tuple[str, int, str]


def table_of_dumps(dumps: list[Dump], notes: list[Note]) -> pa.Table:
    """For a job that left nothing else."""
    job = DumpedJob(dumps, 1)
    notes += job.notes
    return _table(job, {names.RUN_ID: RUN_ID}, {}, like_ours=False)


def with_dumps(table: pa.Table, dumps: list[Dump], notes: list[Note]) -> pa.Table:
    """The dumps join the attempt in which their last call was made."""
    if not dumps:
        return table
    latest = max(dump.last_ns for dump in dumps)
    starts, ends = table["start_ns"].to_numpy(), table["end_ns"].to_numpy()
    if not starts.min() <= latest <= ends.max() + _SLACK:
        notes.append(Note("dumps_of_another_run", {"first": str(dumps[0].path)}))
        return table
    (process,) = table.slice(int(np.where(starts <= latest, starts, 0).argmax()), 1).to_pylist()
    job = DumpedJob(dumps, process["world_size"])
    notes += job.notes
    resource = {
        names.RUN_ID: process["run_id"],
        names.RUN_ATTEMPT: process["attempt"],
        _HOST: process["machine"],
    }
    return _joined(table, _table(job, resource, _machines(table), like_ours=True))


def _table(job: DumpedJob, resource: dict[str, Any], machines: dict[int, str], like_ours: bool) -> pa.Table:
    builder = TableBuilder()
    # One moment for all, since dumps say nothing of where the run's time went.
    time = max(dump.last_ns for dump in job.dumps) or job.dumps[0].path.stat().st_mtime_ns
    for dump, attributes in _describe(job, like_ours):
        host = machines.get(dump.rank, resource.get(_HOST, ""))
        own = {**resource, names.WORLD_SIZE: job.world_size, _HOST: host}
        builder.add(span_document(own, "flight recorder", (time, time), attributes), dump.path)
    return builder.finish("")


def _machines(table: pa.Table) -> dict[int, str]:
    ranks = table["rank"].to_numpy()[::-1]
    found, last = np.unique(ranks, return_index=True)
    return dict(zip(found.tolist(), table["machine"].take(len(ranks) - 1 - last).to_pylist(), strict=True))


def _joined(table: pa.Table, more: pa.Table) -> pa.Table:
    """The analysis needs every column but the attributes in one piece."""
    both = pa.concat_tables([table, more])
    columns = [
        both[name] if name == "attributes" else both[name].combine_chunks() for name in both.column_names
    ]
    return pa.table(columns, table.schema)


def _describe(job: DumpedJob, like_ours: bool) -> Iterator[tuple[Dump, dict[str, Any]]]:
    """`like_ours` names groups and numbers collectives as our spans do. Otherwise they match torch's logs."""
    launched, first = job.launched(), int(like_ours)
    groups = {group for own in launched.values() for group in own}
    namesakes = Counter((group.backend, group.name) for group in groups)
    on_device = {group.name for dump in job.dumps for group in dump.entries if group.backend != GLOO}
    descriptions = {name: text for dump in job.dumps for name, text in dump.descriptions.items()}

    @functools.cache
    def name_of(group: GroupId) -> str:
        lowest = min(group.ranks, default=0) if like_ours or namesakes[group[:2]] > 1 else 0
        is_mixed = group.backend == GLOO and group.name in on_device
        return group.name + (f"@{lowest}" if lowest else "") + ":cpu" * is_mixed

    @functools.cache
    def facts_of(group: GroupId) -> tuple[str, str]:
        description = descriptions[group.name]
        return pending_calls.pack_ranks(job.members(group)), "" if description == "undefined" else description

    for dump in job.dumps:
        entries = [(entry, group) for group, own in dump.entries.items() for entry in own]
        entries.sort(key=lambda pair: (pair[0].created_ns, pair[0].record))
        pending = [(entry, group) for entry, group in entries if not entry.finished]
        calls = [
            _call(dump, entry, group, name_of(group), job.members(group), first) for entry, group in pending
        ]
        if calls:
            calls[0] = calls[0]._replace(early_by=_early_by(entries))
        own = {name_of(g): Group(count - first, *facts_of(g)) for g, count in launched[dump].items()}
        held_up = [entry for (entry, _), call in zip(pending, calls, strict=True) if not call.in_background]
        shown = held_up[:1] or [entry for entry, _ in entries[-1:]]
        frames = [frame for entry in shown for frame in _frames(entry)]
        yield (
            dump,
            {
                names.KIND: names.Kind.DUMP,
                names.RANK: dump.rank,
                names.DUMP_RUNS_AHEAD: all(group.backend != GLOO for _, group in pending),
                names.STACKTRACE: "".join('  File "{}", line {}, in {}\n'.format(*f) for f in frames[::-1]),
                **pending_calls.encode(calls, own, _LIST_CHARACTERS),
            },
        )


def _call(
    dump: Dump, entry: Entry, group: GroupId, name: str, members: tuple[int, ...], first: int
) -> PendingCall:
    file, line, function = next((frame for frame in _frames(entry) if not is_library(frame[0])), ("", 0, ""))
    return PendingCall(
        op=entry.op,
        group=name,
        sequence=entry.message if entry.is_message else entry.sequence - first,
        peer=members[entry.peer] if entry.peer is not None and entry.peer < len(members) else None,
        size=entry.size,
        file=file,
        line=line,
        function=function,
        in_background=entry.is_message and entry.record <= dump.overtaken,
        started=entry.started,
    )


def _early_by(entries: list[tuple[Entry, GroupId]]) -> int | None:
    """For the oldest unfinished call, going by what followed the calls before it in earlier steps."""
    calls = [(group.name, entry.op, entry.peer, entry.size) for entry, group in entries]
    first = next(index for index, (entry, _) in enumerate(entries) if not entry.finished)
    done = calls[:first]
    for length in range(min(first - 1, _LONGEST_MATCH), 0, -1):
        if ends := [end for end in range(length, first) if done[end - length : end] == done[-length:]]:
            places = (early_by(done[end:], calls[first]) for end in ends)
            return min((place for place in places if place is not None), default=None)
    return None


def _frames(entry: Entry) -> list[_Frame]:
    """Python's, innermost first. JSON has none, and torch can be set to add those of C++."""
    frames = entry.frames if isinstance(entry.frames, list) else []
    found = [(f.get("filename"), f.get("line"), f.get("name")) for f in frames if isinstance(f, dict)]
    return [
        (file, line, name)
        for file, line, name in found
        if isinstance(file, str) and isinstance(line, int) and isinstance(name, str) and not _is_native(file)
    ][:_MOST_FRAMES]


def _is_native(file: str) -> bool:
    return not file or file == "??" or file.endswith((".c", ".cc", ".cpp", ".h", ".hpp", ".so"))
