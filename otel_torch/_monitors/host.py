"""What Linux says of this process's memory and CPU, and of its cgroup. What it does not say is None."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

# Counting a worker's own pages takes time in proportion to its size. It may take this share of a core.
_COUNTING_SHARE = 0.0005


def _text(path: Path | str) -> str:
    """Three system calls, since each lets go of the GIL."""
    try:
        file = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    try:
        return os.read(file, 65536).decode(errors="replace")
    except OSError:
        return ""
    finally:
        os.close(file)


def _number(text: str, place: int = 0) -> int | None:
    words = text.split(maxsplit=place + 1)
    return int(words[place]) if len(words) > place and words[place].isdecimal() else None


def _field(text: str, name: str) -> int | None:
    """From lines such as `MemTotal:  16 kB` or `nr_periods 3`."""
    return _number(f"\n{text}".partition(f"\n{name} ")[2])


class Host:
    def __init__(self, root: Path = Path("/")) -> None:
        self._proc, self._cgroups = root / "proc", root / "sys/fs/cgroup"
        self._page = os.sysconf("SC_PAGE_SIZE")
        self._inherited: dict[int, int] = {}  # by worker, the bytes that it still shares
        self._count_pages_at = 0.0
        total = (_field(_text(self._proc / "meminfo"), "MemTotal:") or 0) * 1024
        limits = [
            (limit, group)
            for group in self._groups("memory")
            for name in ("memory.max", "memory.limit_in_bytes")
            if (limit := _number(_text(group / name))) and limit < total
        ]
        self.memory_limit: int | None = min(limits)[0] if limits else total or None
        self._memory_group = min(limits)[1] if limits else None
        quotas = [(quota, group) for group in self._groups("cpu") if (quota := _cpu_quota(group))]
        self._cpu_quota: float | None = min(quotas)[0] if quotas else None
        self._cpu_group = min(quotas)[1] if quotas else None

    def memory_of(self, pid: int | str = "self") -> int | None:
        """Less the pages of mapped files, which the kernel can drop. A mapped dataset is no leak."""
        text = _text(f"{self._proc}/{pid}/statm")
        resident, shared = _number(text, 1), _number(text, 2)
        return None if resident is None or shared is None else (resident - shared) * self._page

    def workers_memory(self, started: deque[int]) -> int:
        """What only the workers hold. A forked one's size counts the pages that it shares with its parent."""
        while started:
            pid = started.popleft()
            self._inherited[pid] = self.memory_of(pid) or 0
        sizes = {pid: size for pid in self._inherited if (size := self.memory_of(pid))}
        self._inherited = {pid: self._inherited[pid] for pid in sizes}
        if sizes and (now := time.monotonic()) >= self._count_pages_at:
            began = time.thread_time()
            for pid, size in sizes.items():
                if own := _field(_text(f"{self._proc}/{pid}/smaps_rollup"), "Private_Dirty:"):
                    self._inherited[pid] = size - own * 1024
            self._count_pages_at = now + (time.thread_time() - began) / _COUNTING_SHARE
        return sum(max(0, size - self._inherited[pid]) for pid, size in sizes.items())

    def free_memory(self) -> int | None:
        """What is left for all who share the limit. The page cache counts as free."""
        kilobytes = _field(_text(self._proc / "meminfo"), "MemAvailable:")
        free = None if kilobytes is None else kilobytes * 1024
        if self._memory_group is None or self.memory_limit is None:
            return free
        stat = _text(self._memory_group / "memory.stat")
        held = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
        left = max(0, self.memory_limit - sum(_field(stat, name) or 0 for name in held))
        return left if free is None else min(left, free)

    def cores(self) -> float:
        """How many this process may use."""
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(allowed, self._cpu_quota or allowed)

    def cpu_ns(self, native_id: int) -> tuple[int | None, int | None]:
        """How long one of our threads has run, and how long it has been ready to and had no CPU."""
        text = _text(f"{self._proc}/self/task/{native_id}/schedstat")
        return _number(text), _number(text, 1)

    def throttled_periods(self) -> tuple[int | None, int | None]:
        """Of the cgroup's scheduling periods, those in which it used up its CPU quota, and all."""
        stat = _text(self._cpu_group / "cpu.stat") if self._cpu_group else ""
        return _field(stat, "nr_throttled"), _field(stat, "nr_periods")

    def _groups(self, controller: str) -> Iterator[Path]:
        """The process's cgroup and those above it, in versions 1 and 2. A container has only the top."""
        for line in _text(self._proc / "self/cgroup").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if not controllers or controller in controllers.split(","):
                top, own = self._cgroups / (controllers and controller), Path(path.lstrip("/"))
                yield from (top / each for each in (own, *own.parents))


def _cpu_quota(group: Path) -> float | None:
    """In cores."""
    text = _text(group / "cpu.max") or _text(group / "cpu.cfs_quota_us") + _text(group / "cpu.cfs_period_us")
    quota, period = _number(text), _number(text, 1)
    return quota / period if quota and period else None
