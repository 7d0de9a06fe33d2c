"""The file destination: OTLP JSON Lines under `DIR/<run>/`. Only its worker's thread touches the files.

Precious batches have files of their own, so that making room never means rewriting one.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from otel_torch._common.faults import warn_once
from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import Batch, ProcessResource
from otel_torch._export.counters import DELIVERED
from otel_torch._export.disk import DiskQuota, QuotaExceeded, append_whole, drop_reason, run_folder
from otel_torch._export.encoding.encoder import Document
from otel_torch._export.encoding.json_encoder import JsonEncoder
from otel_torch._export.encoding.limits import Limits
from otel_torch._export.sink import ExportResult, Sink

# Lines stay under the 1 MiB at which the Collector's file receiver cuts them by default.
_LINE_SIZE = 256_000
_GZIP_CONTAINER = 16 + zlib.MAX_WBITS


class TraceFile:
    """A file being written. It is unbuffered, so a kill loses nothing and a fork writes nothing twice."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._path = folder / f"{stem}.jsonl"
        self._steps: list[int] = []
        self.file = self._path.open("xb", buffering=0)
        self.size = 0

    def removed(self) -> bool:
        return os.fstat(self.file.fileno()).st_nlink == 0

    def append(self, document: Document) -> None:
        append_whole(self.file.fileno(), document.content, self.size)
        self.size += len(document.content)
        if steps := self._steps + document.steps:
            self._steps = [min(steps), max(steps)]

    def finish(self) -> Path:
        """Close the file, and put its steps in its name."""
        self.file.close()
        if not self.size:
            self._path.unlink()
        elif self._steps:
            return self._path.rename(self._path.with_suffix(".steps-{}-{}.jsonl".format(*self._steps)))
        return self._path


class FileSink(Sink):
    name = "files"

    def __init__(self, directory: Path, max_disk: int, limits: Limits, announce: bool = False) -> None:
        self.directory = directory
        self._max_disk = max_disk
        self._announce = announce
        self._encoder = JsonEncoder(limits)
        self._quota: DiskQuota | None = None
        self._open: dict[bool, TraceFile] = {}  # by whether they are precious

    def write(self, batches: Sequence[Batch], pacer: Pacer) -> Iterator[ExportResult]:
        line_size = min(_LINE_SIZE, self._quota_for(batches[0].source).file_size // 2 + 1)
        for document in self._encoder.documents(batches, line_size, pacer):
            quota = self._quota_for(document.source)
            try:
                self._append(document, quota)
            except (OSError, QuotaExceeded) as error:
                cause = getattr(error, "strerror", None) or error
                warn_once(
                    "cannot write traces to %s (%s); they are counted as dropped. Mend that, or set another "
                    "--directory",
                    quota.folder,
                    cause,
                )
                self._finish(document.precious)
                yield ExportResult(document.spans, drop_reason(error))
            else:
                yield ExportResult(document.spans, DELIVERED)

    def make_folder(self, source: ProcessResource) -> Path:
        """The run's folder. Any thread may call it."""
        folder = run_folder(self.directory, source.run_id)
        if self._announce:
            self._announce = False
            _announce(folder)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def close(self, deadline: float) -> None:
        self._finish(*self._open)

    def abandon(self) -> None:
        for trace_file in self._open.values():
            trace_file.file.close()

    def _quota_for(self, source: ProcessResource) -> DiskQuota:
        if self._quota is None or not self._quota.matches(source):
            self._finish(*self._open)
            self._quota = DiskQuota(self.directory, source, self._max_disk)
        return self._quota

    def _append(self, document: Document, quota: DiskQuota) -> None:
        precious = document.precious
        if precious in self._open and self._open[precious].size >= quota.file_size:
            # A file that cannot be compressed is still good as it is.
            with contextlib.suppress(OSError, QuotaExceeded):
                _compress(self._open.pop(precious).finish(), quota, precious)
        quota.reserve(len(document.content), precious)
        if precious in self._open and self._open[precious].removed():
            self._finish(precious)
        if precious not in self._open:
            self._open[precious] = TraceFile(self.make_folder(quota.source), quota.new_stem(precious))
        self._open[precious].append(document)

    def _finish(self, *kinds: bool) -> None:
        for precious in kinds:
            if trace_file := self._open.pop(precious, None):
                with contextlib.suppress(OSError):
                    trace_file.finish()


def _announce(folder: Path) -> None:
    """Say where traces go. Of a job's processes, only the one that makes the run's folder does."""
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be closed, or None
        view = f"otel-torch report {shlex.quote(str(folder))}"
        sys.stderr.write(
            f"otel-torch: no endpoint is set, so traces go to {folder}; view them with `{view}`\n"
        )


def _compress(path: Path, quota: DiskQuota, precious: bool) -> None:
    """Replace a file with its gzip, which appears only when whole. zlib releases the GIL."""
    partial = path.with_name(f"{path.name.partition('.')[0]}.tmp")
    compressor = zlib.compressobj(1, wbits=_GZIP_CONTAINER)
    with path.open("rb", buffering=0) as plain:
        compressed = [compressor.compress(block) for block in iter(lambda: plain.read(1 << 20), b"")]
    compressed.append(compressor.flush())
    quota.reserve(sum(map(len, compressed)), precious)
    try:
        with partial.open("xb") as file:
            file.writelines(compressed)
        partial.rename(f"{path}.gz")
    finally:
        partial.unlink(missing_ok=True)
    path.unlink()
