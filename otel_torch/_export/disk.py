"""A run's folder, the names of the files in it, and the bound on their size.

Ranks share `max_disk` equally and never talk about it. A rank's processes (loader workers, earlier attempts)
share its part, and learn of each other only by listing the folder. Each `Share` belongs to one thread.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from otel_torch._export.ledger import Dropped
from otel_torch._faults import warn_once
from otel_torch._finished import Source
from otel_torch._pacing import Pacer

SPOOL_FOLDER = "spool"

_OURS = re.compile(
    r"rank(?P<rank>\d+)-(?P<writer>[0-9a-f]{8})-\d{4,}(?P<kept>-kept)?"
    r"(?:(?:\.steps--?\d+--?\d+)?\.jsonl(?:\.gz)?|\.tmp|\.spool|\.spooling)"
)
_PLAIN_NAME = re.compile(r"\w[\w.+=,@-]{0,99}", re.ASCII)
# A process that wrote within this many seconds is taken to be writing still.
_ACTIVE_S = 60
# More writers than this are loader workers that have come and gone.
_MOST_WRITERS = 16


class OverBudget(Exception):
    """What is to be written would not fit even if everything older went."""


class Entry(NamedTuple):
    precious: bool
    modified: float
    size: int
    writer: str
    path: str


def run_folder(directory: Path, run_id: str) -> Path:
    """Always a child of `directory`. Names that had to be changed get a hash, to stay distinct."""
    if _PLAIN_NAME.fullmatch(run_id):
        return directory / run_id
    digest = hashlib.sha256(run_id.encode(errors="backslashreplace")).hexdigest()[:8]
    readable = re.sub(r"[^\w-]+", "_", run_id, flags=re.ASCII).strip("_-")[:80]
    return directory / f"{readable or 'run'}-{digest}"


def reason_for(error: OSError | OverBudget) -> str:
    return Dropped.MAX_DISK if isinstance(error, OverBudget) else Dropped.DISK_ERROR


def append_whole(descriptor: int, content: bytes, offset: int) -> None:
    """Write at the file's end, `offset`. A full disk leaves no part behind, which would spoil the file."""
    try:
        written = 0
        while written < len(content):
            written += os.pwrite(descriptor, content[written:], offset + written)
    except OSError:
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, offset)
        raise


class Share:
    """One writer's view of its rank's part of `max_disk`."""

    def __init__(self, directory: Path, source: Source, max_disk: int) -> None:
        self.source = source
        self.folder = run_folder(directory, source.run_id)
        self._ranks = max(source.world_size, source.rank + 1)
        self._size = max_disk // self._ranks
        # Eviction takes whole files, so one must be a small part of the whole.
        self.file_size = min(self._size // 16, 32_000_000)
        self._writer = os.urandom(4).hex()
        self._files = 0
        self._allowance = 0

    def suits(self, source: Source) -> bool:
        mine = self.source
        return (source.run_id, source.rank, source.world_size) == (mine.run_id, mine.rank, mine.world_size)

    def new_stem(self, precious: bool) -> str:
        self._files += 1
        return f"rank{self.source.rank}-{self._writer}-{self._files:04d}{'-kept' if precious else ''}"

    def reserve(self, size: int, precious: bool, pacer: Pacer) -> bool:
        """Make room for `size` more bytes, or raise `OverBudget`. True if files may have been removed."""
        if size <= self._allowance:
            self._allowance -= size
            return False
        # Listing a shared folder is slow. So keep a quarter free, and let each writer use a part of that
        # before it looks again.
        headroom = self._size // 4
        if size > self._size - headroom:
            raise OverBudget(f"max_disk leaves this rank only {self._size:,} bytes")
        entries = sorted(
            [*self.entries(self.folder, pacer), *self.entries(self.folder / SPOOL_FOLDER, pacer)]
        )
        excess = sum(entry.size for entry in entries) + size + headroom - self._size
        for entry in entries:
            if excess <= 0 or (entry.precious and not precious and excess <= headroom // 2):
                break
            warn_once(
                "the run has filled max_disk, so its oldest steps are being removed from %s", self.folder
            )
            with contextlib.suppress(FileNotFoundError):
                os.unlink(entry.path)
            excess -= entry.size
        recent = time.time() - _ACTIVE_S
        writers = {self._writer, *(entry.writer for entry in entries if entry.modified > recent)}
        self._allowance = headroom // (2 * min(len(writers), _MOST_WRITERS))
        return True

    def entries(self, folder: Path, pacer: Pacer) -> Iterator[Entry]:
        """This rank's files. After a restart on fewer ranks, those of the missing ranks are dealt out too."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
            for item in listing:
                pacer.breathe()
                match = _OURS.fullmatch(item.name)
                if match and int(match["rank"]) % self._ranks == self.source.rank:
                    with contextlib.suppress(FileNotFoundError):
                        status = item.stat(follow_symlinks=False)
                        yield Entry(
                            bool(match["kept"]), status.st_mtime, status.st_size, match["writer"], item.path
                        )
