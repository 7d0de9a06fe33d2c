"""Requests kept on disk until the backend accepts them. Its owner, `PendingRequests`, does the locking.

No file is held open, so a forked child inherits nothing. A process owns its files until it releases them;
then any other process of the same run and rank may adopt them.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from otel_torch._common.faults import warn_once
from otel_torch._common.spans import ProcessResource
from otel_torch._export import spool_format
from otel_torch._export.counters import DELIVERED, SPOOLED, Dropped, ExportCounters
from otel_torch._export.disk import SPOOL_FOLDER, DiskQuota, append_whole
from otel_torch._export.encoding.encoder import Document
from otel_torch._export.sink import ExportResult
from otel_torch._export.spool_format import OWNED, RELEASED, DamagedSpool


@dataclass(eq=False)
class Segment:
    """One spool file that this process owns."""

    path: Path
    counters: ExportCounters  # that count its spans
    size: int = 0
    read_to: int = 0
    spans: int = 0  # not yet answered by the backend
    state: str = SPOOLED


@dataclass(frozen=True)
class RecordLocation:
    """Where a request is in the spool."""

    segment: Segment
    offset: int
    spans: int


class Spool:
    def __init__(self, directory: Path, max_disk: int, counters: ExportCounters) -> None:
        self._directory = directory
        self._max_disk = max_disk
        self._counters = counters
        self._quota: DiskQuota | None = None
        self._segments: list[Segment] = []
        self._open: dict[bool, Segment] = {}  # by whether they are precious
        self._created_folders: list[Path] = []

    def __bool__(self) -> bool:
        return bool(self._segments)

    @property
    def folder(self) -> Path | None:
        return self._quota.folder / SPOOL_FOLDER if self._quota else None

    def quota_for(self, source: ProcessResource) -> DiskQuota:
        if self._quota is None or not self._quota.matches(source):
            self._quota = DiskQuota(self._directory, source, self._max_disk)
            self._open.clear()
        return self._quota

    def append(self, document: Document) -> RecordLocation:
        """Raises `OSError` or `QuotaExceeded`. The caller moves the spans to SPOOLED."""
        quota, precious = self.quota_for(document.source), document.precious
        record = spool_format.packed_record(document.content, document.spans)
        if quota.reserve(len(spool_format.HEADER) + len(record), precious):
            self._drop_removed_files()
        segment = self._open.pop(precious, None)
        if segment is None or segment.size >= quota.file_size or segment not in self._segments:
            segment = self._new_segment(quota.folder / SPOOL_FOLDER / f"{quota.new_stem(precious)}{OWNED}")
        content = record if segment.size else spool_format.HEADER + record
        try:
            _append_privately(segment.path, content, segment.size)
        except OSError:
            if not segment.spans:
                self._remove(segment)
            raise
        self._open[precious] = segment
        segment.size += len(content)
        segment.spans += document.spans
        return RecordLocation(segment, segment.size - len(record), document.spans)

    def take(self, size: int) -> Iterator[tuple[RecordLocation, bytes]]:
        """The oldest unsent requests, of about `size` bytes in all. Complete them before taking more."""
        while self._segments:
            segment, taken = self._segments[0], 0
            try:
                for record in spool_format.read_records(segment.path, segment.read_to):
                    location = RecordLocation(segment, record.offset, record.spans)
                    if record.request is None:
                        segment.read_to = record.end
                    elif taken and taken + len(record.request) > size:
                        return
                    else:
                        segment.read_to, taken = record.end, taken + len(record.request)
                        yield location, record.request
            except (OSError, DamagedSpool) as error:
                if not taken:
                    self._drop(segment, error)
                    continue
            if taken:
                return
            # Whatever is left was marked by `otel-torch send`, unless the file has been cut short.
            self._move_rest(segment, DELIVERED if segment.read_to >= segment.size else Dropped.DISK_ERROR)
            self._remove(segment)

    def complete(self, location: RecordLocation, results: list[ExportResult]) -> None:
        """Record the backend's answer to one request."""
        segment = location.segment
        for count, state in results:
            segment.counters.move(count, segment.state, state)
        segment.spans -= location.spans
        with contextlib.suppress(OSError):
            spool_format.mark_sent(segment.path, location.offset)
        if segment.spans == 0 and segment in self._segments:
            self._remove(segment)

    def _drop_removed_files(self) -> None:
        """Count as dropped the spans of files that this or another process removed to make room."""
        for segment in [segment for segment in self._segments if not os.path.exists(segment.path)]:
            self._drop(segment, FileNotFoundError())

    def files_of_others(self) -> list[Path]:
        """The files of this rank that this process does not own."""
        if not (self._quota and self.folder):
            return []
        own = {segment.path for segment in self._segments}
        with contextlib.suppress(OSError):
            return sorted({Path(entry.path) for entry in self._quota.entries(self.folder)} - own)
        return []

    def adopt(self) -> None:
        """Take over what loader workers and earlier attempts left. Their spans are not in our counts."""
        for path in self.files_of_others():
            if path.suffix == RELEASED:
                # Only one process's renaming succeeds.
                with contextlib.suppress(OSError):
                    self._segments.append(Segment(path.rename(path.with_suffix(OWNED)), ExportCounters()))

    def release(self) -> None:
        """Leave what is unsent to another process, or to `otel-torch send`."""
        self._drop_removed_files()
        for segment in self._segments:
            with contextlib.suppress(OSError):
                segment.path = segment.path.rename(segment.path.with_suffix(RELEASED))
        self._segments.clear()

    def remove_empty_folders(self) -> None:
        for folder in self._created_folders:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _new_segment(self, path: Path) -> Segment:
        missing = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._created_folders += missing
        self._segments.append(Segment(path, self._counters))
        return self._segments[-1]

    def _drop(self, segment: Segment, error: Exception) -> None:
        if not isinstance(error, FileNotFoundError):
            warn_once("cannot read the spool file %s (%s)", segment.path, error)
        self._move_rest(
            segment, Dropped.MAX_DISK if isinstance(error, FileNotFoundError) else Dropped.DISK_ERROR
        )
        self._segments.remove(segment)

    def _move_rest(self, segment: Segment, state: str) -> None:
        segment.counters.move(segment.spans, SPOOLED, state)
        segment.state = state

    def _remove(self, segment: Segment) -> None:
        self._segments.remove(segment)
        with contextlib.suppress(OSError):
            segment.path.unlink()


def _append_privately(path: Path, content: bytes, offset: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | (0 if offset else os.O_CREAT | os.O_EXCL), 0o600)
    try:
        append_whole(descriptor, content, offset)
    finally:
        os.close(descriptor)
