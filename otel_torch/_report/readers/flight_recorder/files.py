"""Finds the dumps among a directory's files, and loads them as plain data."""

from __future__ import annotations

import gzip
import io
import json
import pickle
import re
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any, NoReturn

from otel_torch._report.readers.errors import SourceError
from otel_torch._report.spans import MAX_RANKS

MAX_DUMP_BYTES = 256 * 2**20

_HEAD_BYTES = 4096
_KEYS = re.compile(rb"pg_config|pg_status|collective_seq_id")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_DUMP_NAME = re.compile(r"dump|trace|flight|^rank_?\d+$", re.IGNORECASE)
# Ours, and those that an editor or a file manager leaves.
_OTHER_NAME = re.compile(r"^\.|\.(jsonl|status)(\.gz)?$")
_NUMBER = re.compile(r".*rank[_-]?(\d+)|.*?(\d+)\D*$", re.IGNORECASE | re.DOTALL)


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _Refused(
            f"refused: the pickle names {module[:80]}.{name[:80]}, and a dump holds only plain data"
        )


class _Refused(Exception):
    pass


def find_dumps(source: Path) -> list[list[Path]]:
    """The dumps in a directory, or the file itself if it is one. Each list has one pattern of names."""
    if source.is_file():
        head = _head(source)
        return [[source]] if _has_keys(head) or _PICKLE.match(head) else []
    series: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for path in sorted(source.rglob("*")) if source.is_dir() else ():
        if not _OTHER_NAME.search(path.name) and path.is_file():
            series[path.parent, re.sub(r"\d+(?=\D*$)", "#", path.name)].append(path)
    # A damaged dump is known by its siblings.
    return [paths for paths in series.values() if any(map(_is_dump, paths))]


def rank_of(path: Path) -> int:
    """torch puts the rank at the end of the name, and nowhere inside the file."""
    for name in (path.name, path.parent.name):
        if (match := _NUMBER.match(name)) and (rank := int(match[1] or match[2])) < MAX_RANKS:
            return rank
    raise SourceError(path, "a Flight Recorder dump must have its rank in its name, as in trace_rank_3")


def load(path: Path) -> Any:
    """Raises `SourceError`."""
    try:
        content = _read(path, MAX_DUMP_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise SourceError(path, getattr(error, "strerror", None) or f"damaged gzip data ({error})") from None
    if len(content) > MAX_DUMP_BYTES:
        raise SourceError(path, f"larger than {MAX_DUMP_BYTES >> 20} MiB, the limit for one dump")
    if not content:
        raise SourceError(path, "the dump is empty, as when its process died while writing it")
    try:
        return _PlainData(io.BytesIO(content)).load() if _PICKLE.match(content) else json.loads(content)
    except _Refused as refusal:
        raise SourceError(path, str(refusal)) from None
    except Exception as error:  # a damaged pickle can raise almost anything
        raise SourceError(path, f"the dump is damaged or cut short ({str(error)[:200]})") from None


def _is_dump(path: Path) -> bool:
    """A checkpoint or a data set may be a pickle too."""
    head = _head(path)
    return _has_keys(head) or bool(_PICKLE.match(head) and _DUMP_NAME.search(path.name))


def _has_keys(head: bytes) -> bool:
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return bool((_PICKLE.match(head) or text.startswith(b"{")) and _KEYS.search(text))


def _head(path: Path) -> bytes:
    try:
        return _read(path, _HEAD_BYTES)
    except (OSError, EOFError, zlib.error):
        return b""


def _read(path: Path, most: int) -> bytes:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        return file.read(most)
