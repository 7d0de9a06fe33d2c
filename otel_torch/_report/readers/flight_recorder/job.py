"""Reads a job's dumps together, since only its peers' dumps show some of a rank's state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from otel_torch._report.analysis.wait_graph import MEETINGS
from otel_torch._report.model import Note
from otel_torch._report.readers.errors import OnProblem, SourceError
from otel_torch._report.readers.flight_recorder.dump import GLOO, Dump, Entry, GroupId, read_dump

_DEFAULT_GROUP = "default_pg"


class DumpedJob:
    def __init__(self, dumps: list[Dump], world_size: int) -> None:
        self.notes: list[Note] = []
        self.world_size = max(world_size, *(dump.world_size for dump in dumps))
        self._index(dumps)
        if stale := {dump for group in self._users for dump in self._stale(group)}:
            self.notes.append(Note("stale_dumps", {"ranks": sorted(dump.rank for dump in stale)}))
            # Calls that were merely under way at different moments show no hang.
            if 2 * len(stale) >= len(dumps):
                for dump in dumps:
                    dump.entries = {}
            self._index([dump for dump in dumps if dump not in stale])
        for group in self._users:
            self._reopen_failed_calls(group)

    def members(self, group: GroupId) -> tuple[int, ...]:
        """Empty if unknown, as for most of gloo's groups."""
        is_default = self._users[group][0].descriptions[group.name] == _DEFAULT_GROUP
        return group.ranks or (tuple(range(self.world_size)) if is_default else ())

    def launched(self) -> dict[Dump, dict[GroupId, int]]:
        """The latest collective of each rank, in the groups where somebody has a call unfinished."""
        latest: dict[Dump, dict[GroupId, int]] = {dump: {} for dump in self.dumps}
        for group, users in self._users.items():
            pending = [entry for dump in users for entry in dump.entries[group] if not entry.finished]
            if not pending:
                continue
            for dump in users:
                latest[dump][group] = dump.launched(group)
            possible = range(min(e.sequence for e in pending) - 1, max(d.launched(group) for d in users) + 1)
            members = set(self.members(group))
            for dump in (each for each in self.dumps if each.rank in members and group not in each.entries):
                if (count := _count_from_status(dump, users[0].ids[group], possible)) is not None:
                    latest[dump][group] = count
        return latest

    def _index(self, dumps: list[Dump]) -> None:
        self.dumps = dumps
        self._users: dict[GroupId, list[Dump]] = defaultdict(list)
        for dump in dumps:
            for group in dump.entries:
                self._users[group].append(dump)

    def _stale(self, group: GroupId) -> list[Dump]:
        """Two dumps are of different moments if one finished a collective that the other had not launched."""
        if group.backend == GLOO:
            return []
        newest = max(self._users[group], key=lambda dump: dump.last_ns)

        def met(dump: Dump) -> int:
            done = (e.sequence for e in dump.entries[group] if e.finished and e.op.startswith(MEETINGS))
            return max(done, default=0)

        newest_met, newest_launched = met(newest), newest.launched(group)
        return [d for d in self._users[group] if newest_met > d.launched(group) or met(d) > newest_launched]

    def _reopen_failed_calls(self, group: GroupId) -> None:
        """A call that failed, or that paired up with another kind of call, may look finished."""
        users = self._users[group]
        calls: dict[int, list[Entry]] = defaultdict(list)
        for dump in users:
            for entry in {e.sequence: e for e in dump.entries[group] if not e.is_message}.values():
                calls[entry.sequence].append(entry)
        is_gloo = group.backend == GLOO
        failed = [
            sequence
            for sequence, same in calls.items()
            if len({entry.op for entry in same}) > 1
            and (is_gloo or not all(entry.finished for entry in same))
        ]
        if is_gloo:
            failed += self._gloo_failures(group, calls)
        for dump in users if failed else ():
            for entry in dump.entries[group]:
                entry.finished &= entry.is_message or entry.sequence < min(failed)

    def _gloo_failures(self, group: GroupId, calls: dict[int, list[Entry]]) -> list[int]:
        """gloo retires a call that timed out, or whose peer died, like any other."""
        users, last = self._users[group], max(calls, default=0)
        if last and (timeout := calls[last][0].timeout_ns):
            # A rank that came after the others had given up counts as one that never came.
            deadline = min(entry.created_ns for entry in calls[last]) + timeout
            for dump in users:
                if (
                    len(own := dump.entries[group]) > 1
                    and own[-1].sequence == last
                    and own[-1].created_ns > deadline
                ):
                    own.pop()
        missing = set(self.members(group)) - {dump.rank for dump in self.dumps}
        reached = min(dump.launched(group) for dump in users)
        return [reached + 1, *([last] if 0 < len(missing) <= len(users) else [])]


def _count_from_status(dump: Dump, peers_id: int, possible: range) -> int | None:
    """The status gives counts by torch's number for a group, and only an entry says which group that is."""
    taken = set(dump.ids.values())
    counts = {key: count for key, count in dump.enqueued.items() if key not in taken and count in possible}
    return counts.get(peers_id, min(counts.values(), default=None))


def read_newest(
    series: list[list[Path]], progress: Callable[[str], None], on_problem: OnProblem, notes: list[Note]
) -> list[Dump]:
    """The newest job's dumps, which may lie in a folder for each machine."""
    found: list[tuple[Path, list[Dump]]] = []
    for paths in series:
        dumps = []
        for path in paths:
            progress(f"reading {path.name}")
            try:
                dumps.append(read_dump(path))
            except SourceError as problem:
                on_problem(problem)
        if dumps:
            found.append((paths[0], dumps))
    chosen: dict[int, Dump] = {}
    older = []
    for path, dumps in sorted(found, key=lambda each: -max(dump.last_ns for dump in each[1])):
        if any(dump.rank in chosen and not _adds_backend(dump, chosen[dump.rank]) for dump in dumps):
            older.append(path)
            continue
        for dump in sorted(dumps, key=lambda dump: -dump.last_ns):
            if (known := chosen.setdefault(dump.rank, dump)) is not dump and _adds_backend(dump, known):
                known.entries |= dump.entries
                known.descriptions |= dump.descriptions
                known.ids |= dict.fromkeys(dump.ids, -1)
    if older:
        notes.append(Note("older_dumps", {"first": str(older[0]), "count": len(older)}))
    return [chosen[rank] for rank in sorted(chosen)]


def _adds_backend(dump: Dump, known: Dump) -> bool:
    """gloo and NCCL have a recorder each."""
    backends, others = ({group.backend for group in each.entries} for each in (dump, known))
    return bool(backends and others) and backends.isdisjoint(others)
