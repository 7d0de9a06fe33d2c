"""Finds memory that grows steadily, and says what memory had to do with a crash."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from otel_torch._common import names
from otel_torch._common.names import Outcome
from otel_torch._report.analysis.crashes import OUT_OF_MEMORY
from otel_torch._report.analysis.readings import as_number, last_rows, numbers_at, process_of, sent_with
from otel_torch._report.analysis.suspects import trace_ids
from otel_torch._report.model import OTHER, Finding, Run
from otel_torch._report.spans import MAX_RANKS, Array

MEMORY_GROWTH = "memory_growth"
HOST, DEVICE = "host", "device"
_HELD = {HOST: names.HOST_BYTES, DEVICE: names.DEVICE_ALLOCATED_BYTES}
_LIMIT = {HOST: names.HOST_LIMIT_BYTES, DEVICE: names.DEVICE_LIMIT_BYTES}

_LEAST_BYTES, _LEAST_SHARE, _LEAST_RISES = 32e6, 0.03, 4
# The last parts of a run in which growth is looked for. The first fifth is left to warm-up.
_WINDOWS = (0.8, 0.4, 0.2)
_NEAR_LIMIT = 0.1
# A rank's last reading may be this old when it is killed.
_STALE_S = 2

_SIZE = r"(\d{1,24}(?:\.\d+)?) ?(bytes|[KMGTPE]iB)"
_REQUESTED = re.compile(rf"(?:[Tt]ried|Unable) to allocate {_SIZE}")
_ALLOCATED = re.compile(rf"{_SIZE} is allocated by PyTorch")
_CAPACITY = re.compile(rf"total capacity of {_SIZE}")
_ON_DEVICE = re.compile(r"CUDA|HIP|XPU|MPS|CUBLAS|CUDNN")


class _Growth(NamedTuple):
    attempt: int
    rank: int
    bytes_per_s: float
    bytes_per_step: float
    first: int  # rows of `Run.rank_steps`
    last: int


def find_memory_growth(run: Run) -> Iterator[Finding]:
    """One finding for each kind of memory, of the latest attempt in which it grew."""
    for memory, name in _HELD.items():
        if not (found := list(_growths(run, name))):
            continue
        found = [each for each in found if each.attempt == found[-1].attempt]
        lasts = np.array([each.last for each in found])
        held, limit = numbers_at(run, name, lasts), numbers_at(run, _LIMIT[memory], lasts)
        rates = np.array([each.bytes_per_s for each in found])
        if memory == HOST:
            # The ranks of a machine fill it together.
            machines = run.spans.machine.codes[run.rank_steps.span[lasts]] + 1
            left = numbers_at(run, names.HOST_FREE_BYTES, lasts) / np.bincount(machines, rates)[machines]
        else:
            left = (limit - held) / rates
        index = int(rates.argmax() if np.isnan(left).all() else np.lexsort((-rates, left))[0])
        worst, steps = found[index], run.steps.number[run.rank_steps.step[[found[index].first, lasts[index]]]]
        details = {
            "memory": memory,
            "rank": worst.rank,
            "bytes_per_s": worst.bytes_per_s,
            "bytes_per_step": worst.bytes_per_step,
            "held_bytes": _whole(held[index]),
            "limit_bytes": _whole(limit[index]),
            "runs_out_in_s": None if math.isnan(left[index]) else max(0.0, left[index]),
            "since_step": steps[0],
            "attempt": worst.attempt,
            "earlier_attempt": worst.attempt < len(run.attempts) - 1,
        }
        traces, ranks = trace_ids(run, lasts[index : index + 1]), [each.rank for each in found]
        yield Finding(MEMORY_GROWTH, ranks, OTHER, None, traces, [int(steps[1])], details)


def _growths(run: Run, name: str) -> Iterator[_Growth]:
    part, rows = run.rank_steps, sent_with(run, name)
    if not len(rows):
        return
    sizes = run.spans.attribute(name, part.span[rows]).map(as_number, math.nan)
    rows, sizes, lasts = rows[~np.isnan(sizes)], sizes[~np.isnan(sizes)], last_rows(run)
    processes, firsts = np.unique(process_of(run, rows), return_index=True)
    for process, own, size in zip(
        processes.tolist(), *(np.split(a, firsts[1:]) for a in (rows, sizes)), strict=False
    ):
        attempt, rank = divmod(process, MAX_RANKS)
        if len(own) <= _LEAST_RISES:
            continue
        # No reading for longer than usual means that the figure has stood still.
        last = lasts[attempt, rank]
        if part.end[last] - part.end[own[-1]] > 2 * np.diff(part.end[own[-_LEAST_RISES:]]).max():
            own, size = np.append(own, last), np.append(size, size[-1])
        seconds = (part.end[own] - part.end[own[0]]) / 1e9
        if rise := _steady_rise(seconds, size):
            first = int(np.searchsorted(seconds, rise[0]))
            steps = np.ptp(run.steps.number[part.step[own[[first, -1]]]]) / max(
                run.attempts[attempt].stride, 1
            )
            yield _Growth(
                attempt,
                rank,
                rise[1],
                rise[1] * (seconds[-1] - seconds[first]) / max(steps, 1),
                own[first],
                last,
            )


def _steady_rise(seconds: Array, sizes: Array) -> tuple[float, float] | None:
    """Since when, and the bytes a second. It must rise in each quarter of a window, and not slow down."""
    # What is given back later, as at the end of each epoch, does not count.
    floor = np.minimum.accumulate(sizes[::-1])[::-1]
    for share in _WINDOWS:
        start, length = seconds[-1] * (1 - share), seconds[-1] * share
        levels = np.interp(np.linspace(start, seconds[-1], 5), seconds, floor)
        rises, total = np.diff(levels), levels[-1] - levels[0]
        earlier = 0 if share == _WINDOWS[0] else levels[0] - np.interp(start - length, seconds, floor)
        if (
            total >= max(_LEAST_BYTES, _LEAST_SHARE * levels[0])
            and (np.diff(floor)[seconds[1:] > start] > 0).sum() >= _LEAST_RISES
            and rises.min() >= total / 16
            and rises[-1] >= max(total, earlier) / 8
            and levels[-1] - sizes[seconds <= start].max() >= total / 2
        ):
            return start, total / length
    return None


def add_memory_facts(run: Run, crash: Finding, growths: list[Finding]) -> None:
    """For a rank that ran out of memory, or was killed in the way that the kernel does it."""
    details, rank, attempt = crash.details, crash.ranks[0], crash.details["attempt"]
    was_killed = details["cause"] == Outcome.KILLED and details["signal"] in (None, "SIGKILL")
    if details["cause"] != OUT_OF_MEMORY and not (was_killed and not details["stopped"]):
        return
    error = details["error"] or ""
    memory = DEVICE if _ON_DEVICE.search(error) else HOST
    final = next(
        (p.span.attributes for p in run.processes if (p.attempt, p.span.rank) == (attempt, rank)), {}
    )
    last = last_rows(run).get((attempt, rank))

    def latest(name: str) -> int | None:
        in_steps = math.nan if last is None else numbers_at(run, name, np.array([last]))[0]
        return _whole(as_number(final.get(name, in_steps)))

    alike = (
        each for each in growths if (each.details["memory"], each.details["attempt"]) == (memory, attempt)
    )
    rate = next((each.details["bytes_per_s"] for each in alike if rank in each.ranks), None)
    facts: dict[str, Any] = {
        "memory": memory,
        "requested_bytes": _size_in(error, _REQUESTED),
        "held_bytes": _size_in(error, _ALLOCATED) or latest(_HELD[memory]),
        "limit_bytes": _size_in(error, _CAPACITY) or latest(_LIMIT[memory]),
        "growth_bytes_per_s": rate,
    }
    if was_killed:
        free, limit = latest(names.HOST_FREE_BYTES), facts["limit_bytes"]
        is_near = free is not None and limit and free <= _NEAR_LIMIT * limit + _STALE_S * (rate or 0)
        facts |= {"free_bytes": free, "near_limit": bool(is_near)}
    details |= facts


def _size_in(error: str, pattern: re.Pattern[str]) -> int | None:
    match = pattern.search(error)
    return round(float(match[1]) * 1024 ** "bKMGTPE".index(match[2][0])) if match else None


def _whole(number: float) -> int | None:
    return None if math.isnan(number) else int(number)
