"""One rank's dump: the calls that it recorded, and which of them have finished."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from otel_torch._report.readers.errors import SourceError
from otel_torch._report.readers.flight_recorder.files import load, rank_of
from otel_torch._report.spans import MAX_RANKS

GLOO = "gloo"
# The entry that ends a batch of calls. Only it is followed on the device.
_BATCH = "coalesced"
_BATCH_NAMES = (_BATCH, "ALLGATHER_coalesced", "REDUCE_SCATTER_coalesced")
# As in "nccl:recv 3<-0". Both numbers are ranks within the group.
_TITLE = re.compile(r"(?:(\w+):)?_?(\w*)(?: \d+(?:->|<-)(\d+))?")
_OPS = {
    "allreducebarrier": "barrier",
    "allreduce": "all_reduce",
    "sparseallreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "reducescatter": "reduce_scatter",
    "broadcast": "broadcast",
    "reduce": "reduce",
}
_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
# Of the finished calls, only so many are kept, and each group's latest. More would only fill the memory.
_HISTORY = 256


class GroupId(NamedTuple):
    backend: str
    name: str
    # Siblings that one call split off may share a name. Empty if the dump does not tell.
    ranks: tuple[int, ...]


@dataclass(slots=True, eq=False)
class Entry:
    record: int  # counts the rank's entries, in all groups
    op: str
    sequence: int  # of the group's latest collective, also in a send or a receive
    message: int  # of the group's latest send or receive
    peer: int | None  # within the group
    created_ns: int
    timeout_ns: int
    started: bool
    finished: bool
    retired: bool
    size: int
    frames: Any

    @property
    def is_message(self) -> bool:
        return self.op in ("send", "recv")


@dataclass(eq=False)
class Dump:
    path: Path
    rank: int
    world_size: int  # at least
    entries: dict[GroupId, list[Entry]]  # oldest first
    # By torch's number for a group, which is not the same on all ranks.
    ids: dict[GroupId, int]
    enqueued: dict[int, int]
    descriptions: dict[str, str]
    # The newest entry after which the rank finished something.
    overtaken: int
    last_ns: int

    def launched(self, group: GroupId) -> int:
        return self.entries[group][-1].sequence


def read_dump(path: Path) -> Dump:
    """Raises `SourceError`."""
    content = load(path)
    if not isinstance(content, dict) or not content.keys() & {"entries", "pg_config"}:
        raise SourceError(path, "not a Flight Recorder dump")
    try:
        return _parse(content, path)
    except KeyError as error:
        raise SourceError(path, f"a damaged Flight Recorder dump: {error} is missing") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise SourceError(path, f"a damaged Flight Recorder dump ({str(error)[:200]})") from None


def _parse(content: dict[str, Any], path: Path) -> Dump:
    """JSON gives some numbers as text, and leaves out an empty list of entries."""
    rank = rank_of(path)
    members = {name: _ranks(group["ranks"]) for name, group in content.get("pg_config", {}).items()}
    status = {int(key): value for key, value in content.get("pg_status", {}).items()}
    by_name: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    ids, descriptions = {}, {}
    for index, raw in enumerate(content.get("entries") or ()):
        name, description = map(_text, raw["process_group"])
        backend, entry = _entry(raw, index)
        by_name[backend, name].append(entry)
        ids[backend, name], descriptions[name] = int(raw.get("pg_id", -1)), description
    everything = sorted((entry for own in by_name.values() for entry in own), key=lambda entry: entry.record)
    recent = everything[-_HISTORY:][0].record if everything else 0
    entries, group_ids = {}, {}
    for (backend, name), own in by_name.items():
        group = GroupId(backend, name, members[name] if rank in members.get(name, ()) else ())
        if kept := own if backend == GLOO else _settle(own, status.get(ids[backend, name], {})):
            entries[group] = [e for e in kept if not e.finished or e.record >= recent or e is kept[-1]]
            group_ids[group] = ids[backend, name]
    # A dump may leave out the finished entries, and then has gaps.
    pairs = itertools.pairwise(everything)
    overtaken = [one.record for one, later in pairs if later.finished or later.record > one.record + 1]
    return Dump(
        path,
        rank,
        max(rank, *(max(ranks, default=0) for ranks in members.values()), 0) + 1,
        entries,
        group_ids,
        {key: int(value["last_enqueued_collective"]) for key, value in status.items()},
        descriptions,
        max(overtaken, default=-1),
        max((entry.created_ns for entry in everything), default=0),
    )


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected text, not {type(value).__name__}")
    return value


def _ranks(listed: Any) -> tuple[int, ...]:
    ranks = tuple(map(int, json.loads(listed) if isinstance(listed, str) else listed))
    if not all(0 <= rank < MAX_RANKS for rank in ranks):
        raise ValueError(f"a rank is not between 0 and {MAX_RANKS:,}")
    return ranks


def _entry(raw: dict[str, Any], index: int) -> tuple[str, Entry]:
    title = _TITLE.match(raw["profiling_name"])
    assert title is not None  # every part of it is optional
    backend, name, peer = title.groups("")
    letters, retired = name.replace("_", ""), bool(raw.get("retired"))
    op = next((op for start, op in _OPS.items() if letters.startswith(start)), name)
    shapes = zip(raw.get("input_sizes") or (), raw.get("input_dtypes") or (), strict=False)
    if not 0 <= (created := int(raw["time_created_ns"])) < 2**63:
        raise ValueError("a time is out of range")
    return backend, Entry(
        record=int(raw.get("record_id", index)),
        op=_BATCH if name in _BATCH_NAMES else op,
        sequence=int(raw["collective_seq_id"]),
        message=int(raw.get("p2p_seq_id", 0)),
        peer=int(peer) if peer else None,
        created_ns=created,
        timeout_ns=int(raw.get("timeout_ms", 0)) * 1_000_000,
        started=raw["state"] == "started",
        # gloo has no events, so its state never changes. NCCL also retires a call that timed out.
        finished=raw["state"] == "completed" or (backend == GLOO and retired),
        retired=retired,
        size=sum(math.prod(map(int, shape)) * _BYTES.get(dtype, 1) for shape, dtype in shapes),
        frames=raw.get("frames"),
    )


def _settle(entries: list[Entry], status: dict[str, Any]) -> list[Entry]:
    """One group's entries without the ends of batches. The calls in a batch never change their own state."""
    enqueued, completed = (
        int(status.get(f"last_{word}_collective", -1)) for word in ("enqueued", "completed")
    )
    launches: dict[tuple[int, int], list[Entry]] = defaultdict(list)
    for entry in entries:
        launches[entry.sequence, entry.message].append(entry)
    uses_batches = any(len(launch) > 1 and launch[0].is_message for launch in launches.values())
    for launch in launches.values():
        last = launch[-1]
        if last.op == _BATCH:
            for entry in launch:
                entry.started, entry.finished = last.started, last.finished
        # A dump may leave out what has finished, and then the end of a batch that has.
        elif len(launch) > 1:
            for entry in launch:
                entry.finished = True
        # Lone messages can finish in any order, and the status has only the latest.
        elif last.is_message and not last.retired and (uses_batches or enqueued == completed):
            last.finished |= last.message <= completed
    return [entry for entry in entries if entry.op != _BATCH]
