"""The file destination: OTLP JSON Lines under `DIR/<run>/`. Only its lane's thread touches the files.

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

from otel_torch._export.disk import OverBudget, Share, append_whole, reason_for
from otel_torch._export.encoding import Document
from otel_torch._export.json_encoder import JsonEncoder
from otel_torch._export.ledger import DELIVERED
from otel_torch._export.limits import Limits
from otel_torch._export.sink import Fate, Sink
from otel_torch._faults import warn_once
from otel_torch._finished import Batch, Source
from otel_torch._pacing import Pacer

# Lines stay under the 1 MiB at which the Collector's file receiver cuts them by default.
_LINE_SIZE = 256_000
_GZIP_CONTAINER = 16 + zlib.MAX_WBITS


class TraceFile:
    """A file being written. Being unbuffered, it loses nothing to a kill and repeats nothing in a fork."""

    def __init__(self, folder: Path, stem: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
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
        self._directory = directory
        self._max_disk = max_disk
        self._announce = announce
        self._encoder = JsonEncoder(limits)
        self._share: Share | None = None
        self._open: dict[bool, TraceFile] = {}  # by whether they are precious

    def write(self, batches: Sequence[Batch], pacer: Pacer) -> Iterator[Fate]:
        line_size = min(_LINE_SIZE, self._share_for(batches[0].source).file_size // 2 + 1)
        for document in self._encoder.documents(batches, line_size, pacer):
            share = self._share_for(document.source)
            try:
                self._append(document, share, pacer)
            except (OSError, OverBudget) as error:
                cause = getattr(error, "strerror", None) or error
                warn_once("cannot write traces to %s (%s); they are counted as dropped", share.folder, cause)
                self._finish(document.precious)
                yield document.spans, reason_for(error)
            else:
                yield document.spans, DELIVERED

    def close(self, deadline: float) -> None:
        self._finish(*self._open)

    def abandon(self) -> None:
        for trace_file in self._open.values():
            trace_file.file.close()

    def _share_for(self, source: Source) -> Share:
        if self._share is None or not self._share.suits(source):
            self._finish(*self._open)
            self._share = Share(self._directory, source, self._max_disk)
        return self._share

    def _append(self, document: Document, share: Share, pacer: Pacer) -> None:
        precious = document.precious
        if precious in self._open and self._open[precious].size >= share.file_size:
            # A file that cannot be compressed is still good as it is.
            with contextlib.suppress(OSError, OverBudget):
                _compress(self._open.pop(precious).finish(), share, precious, pacer)
        share.reserve(len(document.content), precious, pacer)
        if precious in self._open and self._open[precious].removed():
            self._finish(precious)
        if precious not in self._open:
            if self._announce:
                self._announce = False
                _announce(share.folder)
            self._open[precious] = TraceFile(share.folder, share.new_stem(precious))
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


def _compress(path: Path, share: Share, precious: bool, pacer: Pacer) -> None:
    """Readers never see a part of the result. zlib and the file calls release the GIL."""
    partial = path.with_name(f"{path.name.partition('.')[0]}.tmp")
    packer = zlib.compressobj(1, wbits=_GZIP_CONTAINER)
    with path.open("rb", buffering=0) as plain:
        packed = [packer.compress(block) for block in iter(lambda: plain.read(1 << 20), b"")]
    packed.append(packer.flush())
    share.reserve(sum(map(len, packed)), precious, pacer)
    try:
        with partial.open("xb") as file:
            file.writelines(packed)
        partial.rename(f"{path}.gz")
    finally:
        partial.unlink(missing_ok=True)
    path.unlink()
