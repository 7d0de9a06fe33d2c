"""Reads what has been added to a directory of trace files since the last time.

A file is known by its first line and not by its name, as in the Collector's file receiver. So reading goes on
at the right place after the file has been renamed or compressed, and starts afresh if it has been replaced.
"""

from __future__ import annotations

import codecs
import contextlib
import gzip
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from otel_torch._report.readers.builder import TableBuilder, newest_run
from otel_torch._report.readers.directory import WRITER_AND_NUMBER, own_run, recently_modified
from otel_torch._report.readers.errors import SourceError
from otel_torch._report.readers.files import MAX_DOCUMENT_BYTES, find_files, json_problem, numbered_values
from otel_torch._report.readers.otlp import parse_line
from otel_torch._report.readers.status import is_of_live_process, is_status_file

_FINGERPRINT_BYTES = 16_384
_TAIL_BYTES = 2**20
# Of each process's files, when watching begins. The ones before them are long past.
_NEWEST_FILES = 2
_PADDING = b" \t\r\n\0"


class FileFeed:
    interval_s = 2.0
    trace_url = None

    def __init__(self, source: Path) -> None:
        """Raises `SourceError` for another kind of file, which would be waited on for ever."""
        if source.is_file() and ".json" not in source.name.lower():
            raise SourceError(source, "watch follows a directory, a .jsonl file or a backend; try `report`")
        self._source = source
        self._runs: dict[Path, str] = {}  # of the folders that are one run's own
        self.rewind()

    def rewind(self) -> None:
        self._versions: dict[Path, tuple[int, int, int]] = {}  # of the files that were read to their end
        self._fingerprints: dict[Path, int] = {}
        self._offsets: dict[int, int] = {}  # by fingerprint, in bytes before compression
        self._unlisted: set[int] = set()

    def newest_run(self) -> str | None:
        latest = (path for files in self._folders().values() for path in recently_modified(files))
        found = newest_run(value for path in latest for value in _last_value(path))
        return found[1] if found else None

    def read_new(self, builder: TableBuilder) -> Iterator[None]:
        """Adds to the builder, and yields after each document so that the caller can empty it."""
        paths = []
        for folder, files in self._folders().items():
            if folder not in self._runs and (run := own_run(folder, files)):
                self._runs[folder] = run[1]
            paths += files if self._runs.get(folder, builder.run_id) == builder.run_id else []
        past = set() if self._versions else _long_past(paths)
        # Statuses first: once a process has ended, its files hold all that they ever will.
        for path in sorted(paths, key=lambda path: not is_status_file(path)):
            try:
                stat = path.stat()
                version = stat.st_ino, stat.st_size, stat.st_mtime_ns
                if is_status_file(path):
                    if self._versions.get(path) != version and _read_status(path, builder):
                        continue
                elif self._versions.get(path) != version and path not in past:
                    yield from self._read_lines(path, builder)
                self._versions[path] = version
            except FileNotFoundError:
                pass  # renamed or removed since the listing
            except (OSError, EOFError, zlib.error) as error:
                builder.problems.append(SourceError(path, getattr(error, "strerror", None) or str(error)))
        self._forget_all_but(set(paths))

    def close(self) -> None:
        """No file stays open."""

    def _folders(self) -> dict[Path, list[Path]]:
        folders = defaultdict(list)
        # A job that has not started has no directory yet, and one may vanish while it is listed.
        with contextlib.suppress(SourceError):
            for path in find_files(self._source):
                folders[path.parent].append(path)
        return folders

    def _read_lines(self, path: Path, builder: TableBuilder) -> Iterator[None]:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            if not _is_whole(first := file.readline(_FINGERPRINT_BYTES), _FINGERPRINT_BYTES):
                return
            fingerprint = self._fingerprints[path] = hash(first.rstrip())
            file.seek(self._offsets.setdefault(fingerprint, 0))
            # A line without its end is still being written, and is read again next time.
            while _is_whole(line := file.readline(MAX_DOCUMENT_BYTES), MAX_DOCUMENT_BYTES):
                self._offsets[fingerprint] += len(line)
                try:
                    for value in _parsed(line):
                        builder.add(value, path)
                except (ValueError, RecursionError) as error:
                    builder.problems.append(SourceError(path, f"a line is left out: {json_problem(error)}"))
                yield

    def _forget_all_but(self, paths: set[Path]) -> None:
        """A listing can miss a file that is being renamed, so its place is kept for one more."""
        self._versions = {path: version for path, version in self._versions.items() if path in paths}
        self._fingerprints = {path: each for path, each in self._fingerprints.items() if path in paths}
        unlisted = self._offsets.keys() - self._fingerprints.values()
        for fingerprint in unlisted & self._unlisted:
            del self._offsets[fingerprint]
        self._unlisted = unlisted


def _read_status(path: Path, builder: TableBuilder) -> bool:
    """Whether the process lives. Its file then changes without a new time of modification."""
    is_live = is_of_live_process(path)
    # A file that cannot be read yet has only just been made.
    documents = list(numbered_values(path, lambda _: None, parse_line))
    for _, document in documents:
        builder.add(document, path)
    return is_live or not documents


def _is_whole(line: bytes, most: int) -> bool:
    """A saved file may lack its last newline."""
    with contextlib.suppress(ValueError, RecursionError):
        return line.endswith(b"\n") or len(line) == most or bool(_parsed(line))
    return False


def _parsed(line: bytes) -> list[Any]:
    content = line.removeprefix(codecs.BOM_UTF8).strip(_PADDING)
    return [parse_line(content.decode(errors="replace"))] if content else []


def _last_value(path: Path) -> list[Any]:
    """The last whole line shows the newest run in a file that holds several. Otherwise the first will do."""
    if not is_status_file(path):
        with contextlib.suppress(OSError, ValueError, LookupError, RecursionError), path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            whole_lines = file.read().rpartition(b"\n")[0].rstrip(_PADDING)
            return [_parsed(whole_lines.rpartition(b"\n")[2])[0]]
    return next(([value] for _, value in numbered_values(path, lambda _: None, parse_line)), [])


def _long_past(paths: list[Path]) -> set[Path]:
    by_writer: dict[tuple[str, bool], dict[Path, int]] = defaultdict(dict)
    for path in paths:
        if match := WRITER_AND_NUMBER.match(path.name):
            by_writer[match[1], "-kept" in path.name][path] = int(match[2])
    return {path for own in by_writer.values() for path in sorted(own, key=own.__getitem__)[:-_NEWEST_FILES]}
