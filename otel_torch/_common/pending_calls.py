"""How a stall span lists a rank's unfinished calls and its process groups."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple

from otel_torch._common import names

EVALUATION: Final = "evaluation"


class PendingCall(NamedTuple):
    """A collective, a send or a receive that a rank has launched and not finished."""

    op: str
    group: str = ""
    sequence: int | None = None
    peer: int | None = None  # the global rank at the other end of a send or a receive
    size: int | None = None  # comparable between ranks
    step: int | None = None
    phase: str = ""
    after: str = ""  # the last phase to begin before it, or `evaluation`
    file: str = ""
    line: int = 0
    function: str = ""
    # Nobody waits for it yet, or the rank has finished later calls, so it need not be what holds the rank up.
    in_background: bool = False
    # It may have finished: CUDA did not answer.
    unsure: bool = False
    # Only the Flight Recorder tells these: that its kernel began, and how many calls later than now the rank
    # usually makes it. That is 0 for a call in its usual place, and None for a new one.
    started: bool = False
    early_by: int | None = None

    @property
    def is_message(self) -> bool:
        return self.op in ("send", "recv")

    @property
    def is_evaluating(self) -> bool:
        return self.after == EVALUATION

    @property
    def queue(self) -> tuple[object, ...]:
        """Calls with the same queue finish in the order of their launch."""
        return (self.group, self.op, self.peer) if self.is_message else (self.group,)


class Group(NamedTuple):
    launched: int | None = None  # the sequence number of the rank's latest collective
    ranks: str = ""  # as `pack_ranks` gives them; empty if unknown
    description: str = ""


def encode(calls: Sequence[PendingCall], groups: Mapping[str, Group], limit: int) -> dict[str, str]:
    """As a span's attributes, each within `limit` characters. The oldest call of each queue goes last."""
    oldest = {call.queue: index for index, call in reversed(list(enumerate(calls)))}
    by_worth = dict.fromkeys([*sorted(oldest.values()), *range(len(calls))])
    texts = _fitting(((index, _as_json(calls[index])) for index in by_worth), limit)
    awaited = {call.group for call in calls}
    listed = sorted(groups, key=lambda name: name not in awaited)
    members = _fitting(((name, f"{json.dumps(name)}:{_as_json(groups[name])}") for name in listed), limit)
    return {
        names.STALL_CALLS: f"[{','.join(texts[index] for index in sorted(texts))}]",
        names.STALL_GROUPS: f"{{{','.join(members.values())}}}",
    }


def decode(attributes: Mapping[str, Any]) -> tuple[list[PendingCall], dict[str, Group]] | None:
    """None if the span has no such list, or a damaged one."""
    try:
        calls, groups = (json.loads(attributes[key]) for key in (names.STALL_CALLS, names.STALL_GROUPS))
        return (
            [PendingCall(**_checked(call, PendingCall)) for call in calls],
            {name: Group(**_checked(group, Group)) for name, group in groups.items()},
        )
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        return None


def pack_ranks(ranks: Iterable[int]) -> str:
    """As in "0-7", "3,9" or, for every eighth rank, "0-56/8"."""
    runs: list[range] = []
    for rank in sorted(ranks):
        if runs and (len(last := runs[-1]) == 1 or rank == last[-1] + last.step):
            runs[-1] = range(last[0], rank + 1, rank - last[-1])
        else:
            runs.append(range(rank, rank + 1))
    return ",".join(
        ",".join(map(str, run)) if len(run) < 3 else f"{run[0]}-{run[-1]}/{run.step}".removesuffix("/1")
        for run in runs
    )


def unpack_ranks(text: str, world_size: int) -> frozenset[int]:
    """Empty for text that `pack_ranks` did not write."""
    ranks: set[int] = set()
    try:
        for part in text.split(","):
            bounds, _, stride = part.partition("/")
            first, _, last = bounds.partition("-")
            ranks.update(range(int(first), min(int(last or first) + 1, world_size), int(stride or 1)))
    except ValueError:
        return frozenset()
    return frozenset(ranks)


def _as_json(record: PendingCall | Group) -> str:
    defaults = record._field_defaults
    given = {key: value for key, value in record._asdict().items() if value != defaults.get(key)}
    return json.dumps(given, separators=(",", ":"))


def _fitting(texts: Iterable[tuple[Any, str]], limit: int) -> dict[Any, str]:
    kept, room = {}, limit - 1
    for key, text in texts:
        if (room := room - len(text) - 1) < 0:
            break
        kept[key] = text
    return kept


def _checked(fields: Mapping[str, Any], record: type[PendingCall | Group]) -> dict[str, Any]:
    """Fields of a later version, and those of a wrong type, are passed over."""
    defaults = {"op": "", **record._field_defaults}
    types = {key: int if defaults[key] is None else type(defaults[key]) for key in record._fields}
    return {key: value for key, value in fields.items() if type(value) is types.get(key)}
