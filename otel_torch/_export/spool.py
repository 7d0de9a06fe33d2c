"""Requests kept on disk until the backend takes them. Its owner, the outbox, does the locking.

No file is held open, so a forked child inherits nothing. A process owns its files until it releases them;
then any other process of the same run and rank may adopt them.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from otel_torch._export import spool_format
from otel_torch._export.disk import SPOOL_FOLDER, Share, append_whole
from otel_torch._export.encoding import Document
from otel_torch._export.ledger import DELIVERED, SPOOLED, Dropped, Ledger
from otel_torch._export.spool_format import OWNED, RELEASED, DamagedSpool
from otel_torch._faults import warn_once
from otel_torch._finished import Source
from otel_torch._pacing import Pacer


@dataclass(eq=False)
class Segment:
    path: Path
    ledger: Ledger  # that counts its spans
    size: int = 0
    read_to: int = 0
    spans: int = 0  # not yet settled
    place: str = SPOOLED


@dataclass(frozen=True)
class Slot:
    """Where in the spool a request lies."""

    segment: Segment
    offset: int
    spans: int


class Spool:
    def __init__(self, directory: Path, max_disk: int, ledger: Ledger) -> None:
        self._directory = directory
        self._max_disk = max_disk
        self._ledger = ledger
        self._share: Share | None = None
        self._segments: list[Segment] = []
        self._growing: dict[bool, Segment] = {}  # by whether they are precious
        self._made: list[Path] = []

    def __bool__(self) -> bool:
        return bool(self._segments)

    @property
    def folder(self) -> Path | None:
        return self._share.folder / SPOOL_FOLDER if self._share else None

    def follow(self, source: Source) -> Share:
        if self._share is None or not self._share.suits(source):
            self._share = Share(self._directory, source, self._max_disk)
            self._growing.clear()
        return self._share

    def append(self, document: Document, pacer: Pacer) -> Slot:
        """Raises `OSError` or `OverBudget`. The caller moves the spans to SPOOLED."""
        share, precious = self.follow(document.source), document.precious
        record = spool_format.packed_record(document.content, document.spans)
        if share.reserve(len(spool_format.HEADER) + len(record), precious, pacer):
            self.write_off_removed()
        segment = self._growing.pop(precious, None)
        if segment is None or segment.size >= share.file_size or segment not in self._segments:
            segment = self._new_segment(share.folder / SPOOL_FOLDER / f"{share.new_stem(precious)}{OWNED}")
        content = record if segment.size else spool_format.HEADER + record
        try:
            _append_privately(segment.path, content, segment.size)
        except OSError:
            if not segment.spans:
                self._remove(segment)
            raise
        self._growing[precious] = segment
        segment.size += len(content)
        segment.spans += document.spans
        return Slot(segment, segment.size - len(record), document.spans)

    def take(self, size: int) -> Iterator[tuple[Slot, bytes]]:
        """The oldest unsent requests, of about `size` bytes in all. Settle them before taking more."""
        while self._segments:
            segment, taken = self._segments[0], 0
            try:
                for record in spool_format.read_records(segment.path, segment.read_to):
                    slot = Slot(segment, record.offset, record.spans)
                    if record.request is None:
                        segment.read_to = record.end
                    elif taken and taken + len(record.request) > size:
                        return
                    else:
                        segment.read_to, taken = record.end, taken + len(record.request)
                        yield slot, record.request
            except (OSError, DamagedSpool) as error:
                if not taken:
                    self._write_off(segment, error)
                    continue
            if taken:
                return
            # Whatever is left was marked by `otel-torch send`, unless the file has been cut short.
            self._move_rest(segment, DELIVERED if segment.read_to >= segment.size else Dropped.DISK_ERROR)
            self._remove(segment)

    def settle(self, slot: Slot, places: list[tuple[int, str]]) -> None:
        segment = slot.segment
        for count, place in places:
            segment.ledger.move(count, segment.place, place)
        segment.spans -= slot.spans
        with contextlib.suppress(OSError):
            spool_format.mark_sent(segment.path, slot.offset)
        if segment.spans == 0 and segment in self._segments:
            self._remove(segment)

    def write_off_removed(self) -> None:
        """Count the spans of files that were removed to make room, by this process or another."""
        for segment in [segment for segment in self._segments if not os.path.exists(segment.path)]:
            self._write_off(segment, FileNotFoundError())

    def others(self, pacer: Pacer) -> list[Path]:
        """The files of this rank that this process does not own."""
        if not (self._share and self.folder):
            return []
        own = {segment.path for segment in self._segments}
        with contextlib.suppress(OSError):
            return sorted({Path(entry.path) for entry in self._share.entries(self.folder, pacer)} - own)
        return []

    def adopt(self, pacer: Pacer) -> None:
        """Take over what loader workers and earlier attempts left. Their spans are not in our counts."""
        for path in self.others(pacer):
            if path.suffix == RELEASED:
                # Only one process's renaming succeeds.
                with contextlib.suppress(OSError):
                    self._segments.append(Segment(path.rename(path.with_suffix(OWNED)), Ledger()))

    def release(self) -> None:
        """Leave what is unsent to another process, or to `otel-torch send`."""
        self.write_off_removed()
        for segment in self._segments:
            with contextlib.suppress(OSError):
                segment.path = segment.path.rename(segment.path.with_suffix(RELEASED))
        self._segments.clear()

    def remove_empty_folders(self) -> None:
        for folder in self._made:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _new_segment(self, path: Path) -> Segment:
        missing = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._made += missing
        self._segments.append(Segment(path, self._ledger))
        return self._segments[-1]

    def _write_off(self, segment: Segment, error: Exception) -> None:
        if not isinstance(error, FileNotFoundError):
            warn_once("cannot read the spool file %s (%s)", segment.path, error)
        self._move_rest(
            segment, Dropped.MAX_DISK if isinstance(error, FileNotFoundError) else Dropped.DISK_ERROR
        )
        self._segments.remove(segment)

    def _move_rest(self, segment: Segment, place: str) -> None:
        segment.ledger.move(segment.spans, SPOOLED, place)
        segment.place = place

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
