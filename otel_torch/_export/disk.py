"""A run's folder, the names of the files in it, and the bound on their size.

Each rank has an equal quota of `max_disk`, so ranks need not coordinate. A rank's processes (loader workers,
earlier attempts) share its quota, and learn of each other only by listing the folder. Each `DiskQuota`
belongs to one thread.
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

from otel_torch._common.faults import warn_once
from otel_torch._common.spans import ProcessResource
from otel_torch._export.counters import Dropped

SPOOL_FOLDER = "spool"

_FILE_NAME = re.compile(
    r"rank(?P<rank>\d+)-(?P<writer>[0-9a-f]{8})-\d{4,}(?P<kept>-kept)?"
    r"(?:(?:\.steps--?\d+--?\d+)?\.jsonl(?:\.gz)?|\.tmp|\.spool|\.spooling)"
)
_PLAIN_NAME = re.compile(r"\w[\w.+=,@-]{0,99}", re.ASCII)
# A process that wrote within this many seconds counts as an active writer.
_ACTIVE_S = 60
# More writers than this are loader workers that have come and gone.
_MAX_WRITERS = 16


class QuotaExceeded(Exception):
    """The content would not fit even if all older files were removed."""


class StoredFile(NamedTuple):
    precious: bool
    modified: float
    size: int
    writer: str
    path: str


def run_folder(directory: Path, run_id: str) -> Path:
    """The run's folder, always directly under `directory`. A name that had to be changed gets a hash."""
    if _PLAIN_NAME.fullmatch(run_id):
        return directory / run_id
    digest = hashlib.sha256(run_id.encode(errors="backslashreplace")).hexdigest()[:8]
    readable = re.sub(r"[^\w-]+", "_", run_id, flags=re.ASCII).strip("_-")[:80]
    return directory / f"{readable or 'run'}-{digest}"


def drop_reason(error: OSError | QuotaExceeded) -> str:
    return Dropped.MAX_DISK if isinstance(error, QuotaExceeded) else Dropped.DISK_ERROR


def append_whole(descriptor: int, content: bytes, offset: int) -> None:
    """Write all of `content` at the file's end, `offset`, or none of it: a part would spoil the file."""
    try:
        written = 0
        while written < len(content):
            written += os.pwrite(descriptor, content[written:], offset + written)
    except OSError:
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, offset)
        raise


class DiskQuota:
    """Keeps a rank's files within its part of `max_disk`, by removing the oldest."""

    def __init__(self, directory: Path, source: ProcessResource, max_disk: int) -> None:
        self.source = source
        self.folder = run_folder(directory, source.run_id)
        self._ranks = max(source.world_size, source.rank + 1)
        self._size = max_disk // self._ranks
        # Eviction takes whole files, so one must be a small part of the whole.
        self.file_size = min(self._size // 16, 32_000_000)
        self._writer = os.urandom(4).hex()
        self._files = 0
        self._allowance = 0

    def matches(self, source: ProcessResource) -> bool:
        mine = self.source
        return (source.run_id, source.rank, source.world_size) == (mine.run_id, mine.rank, mine.world_size)

    def new_stem(self, precious: bool) -> str:
        self._files += 1
        return f"rank{self.source.rank}-{self._writer}-{self._files:04d}{'-kept' if precious else ''}"

    def reserve(self, size: int, precious: bool) -> bool:
        """Make room for `size` more bytes, or raise `QuotaExceeded`. True if files may have been removed."""
        if size <= self._allowance:
            self._allowance -= size
            return False
        # Listing a shared folder is slow. So keep a quarter free, and let each writer use a part of that
        # before it looks again.
        headroom = self._size // 4
        if size > self._size - headroom:
            raise QuotaExceeded(f"max_disk leaves this rank only {self._size:,} bytes")
        entries = sorted([*self.entries(self.folder), *self.entries(self.folder / SPOOL_FOLDER)])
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
        self._allowance = headroom // (2 * min(len(writers), _MAX_WRITERS))
        return True

    def entries(self, folder: Path) -> Iterator[StoredFile]:
        """This rank's files. After a restart on fewer ranks, the missing ranks' files are shared out."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
            for item in listing:
                match = _FILE_NAME.fullmatch(item.name)
                if match and int(match["rank"]) % self._ranks == self.source.rank:
                    with contextlib.suppress(FileNotFoundError):
                        status = item.stat(follow_symlinks=False)
                        yield StoredFile(
                            bool(match["kept"]), status.st_mtime, status.st_size, match["writer"], item.path
                        )
