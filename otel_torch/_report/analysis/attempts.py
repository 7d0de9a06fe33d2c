"""Sorts a run's spans into its attempts."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

import numpy as np

from otel_torch._common.names import Kind
from otel_torch._report.arrays import group_max, group_min
from otel_torch._report.model import Attempt
from otel_torch._report.spans import FILES_REMOVED, Array, Spans


@dataclass
class _Group:
    """The spans under one attempt id, and later those that were joined to them."""

    labels: list[int]
    start: int
    end: int
    world_size: int
    got_going: bool  # it has steps, passes, a stall or an end
    machines: dict[int, str] = field(default_factory=dict)  # by rank
    training: set[int] = field(default_factory=set)  # the ranks that have steps


def find_attempts(spans: Spans) -> tuple[list[Attempt], Array]:
    """The attempts in order, and for each code of `spans.attempt` the index of its own."""
    removed = json.loads((spans.table.schema.metadata or {}).get(FILES_REMOVED, "[]"))
    attempts, of_label = [], np.zeros(len(spans.attempt.values), np.int32)
    for index, group in enumerate(sorted(_joined(_groups(spans)), key=lambda group: group.start)):
        ids = [spans.attempt.values[label] for label in group.labels]
        machines = dict(sorted(group.machines.items()))
        attempts.append(Attempt(ids[0], group.world_size, machines, any(id in removed for id in ids)))
        of_label[group.labels] = index
    return attempts, of_label


def _groups(spans: Spans) -> list[_Group]:
    label = spans.attempt.codes
    starts, ends, sizes = (
        group_min(label, spans.start),
        group_max(label, spans.end),
        group_max(label, spans.world_size),
    )
    going = set(np.unique(label[spans.rows_of(Kind.RANK, Kind.STALL, Kind.PROCESS)]).tolist())
    groups: dict[int, _Group] = {}
    # A process's spans come in long runs, and the first of each run says all that is needed here.
    columns = (label, spans.rank, spans.machine.codes, spans.has_step)
    firsts = np.flatnonzero(
        np.append(True, np.any([column[1:] != column[:-1] for column in columns], axis=0))
    )
    for code, rank, machine, has_step in set(
        zip(*(column[firsts].tolist() for column in columns), strict=True)
    ):
        if code not in groups:
            groups[code] = _Group([code], int(starts[code]), int(ends[code]), int(sizes[code]), code in going)
        group = groups[code]
        group.machines[rank] = max(spans.machine.values[machine], group.machines.get(rank, ""))
        group.training |= {rank} if has_step else set()
    return [groups[code] for code in sorted(groups, key=spans.attempt.values.__getitem__)]


def _joined(groups: list[_Group]) -> list[_Group]:
    """Until ranks meet, each has an attempt id of its own, and some never do meet."""
    joined: list[_Group] = []
    for group in sorted(
        groups, key=lambda group: (len(group.machines) == 1, not group.training, group.start)
    ):
        hosts = [other for other in joined if len(group.machines) == 1 and _fits(group, other)]
        if host := min(hosts, key=lambda other: other.start, default=None):
            host.labels += group.labels
            host.machines = group.machines | host.machines
            host.training |= group.training
            host.end, host.world_size = max(host.end, group.end), max(host.world_size, group.world_size)
        else:
            joined.append(group)
    return joined


def _fits(lone: _Group, other: _Group) -> bool:
    if other.start < lone.end:
        return lone.start < other.end and lone.training.isdisjoint(other.training)
    # What came before the ranks met belongs to the attempt that followed, unless it got stuck there.
    return not lone.got_going
