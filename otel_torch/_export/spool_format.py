"""Reads and writes spool files. docs/reference/files.md specifies the format."""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MAGIC = b"otel-torch spool "
HEADER = _MAGIC + b"1\n"
OWNED, RELEASED = ".spooling", ".spool"

_RECORD = struct.Struct("<?II")  # sent, spans, length
_LARGEST_REQUEST = 64 << 20


class DamagedSpool(Exception):
    """The message says what is wrong, and where in the file."""


class Record(NamedTuple):
    offset: int
    end: int
    spans: int
    request: bytes | None  # None once it has been sent


def packed_record(request: bytes, spans: int) -> bytes:
    packed = zlib.compress(request, 1)
    return _RECORD.pack(False, spans, len(packed)) + packed


def read_records(path: Path, offset: int = 0) -> Iterator[Record]:
    """The records from `offset` on. A last one that its writer did not finish is skipped."""
    with path.open("rb") as file:
        header = file.read(len(HEADER))
        if not HEADER.startswith(header):
            newer = header.startswith(_MAGIC)
            raise DamagedSpool(
                "written by a newer otel-torch; upgrade to send it" if newer else "not a spool file"
            )
        offset = file.seek(max(offset, len(HEADER)))
        while len(head := file.read(_RECORD.size)) == _RECORD.size:
            sent, spans, length = _RECORD.unpack(head)
            if length > _LARGEST_REQUEST:
                raise DamagedSpool(f"damaged at byte {offset}")
            if len(packed := file.read(length)) < length:
                return
            yield Record(offset, file.tell(), spans, None if sent else _unpacked(packed, offset))
            offset = file.tell()


def mark_sent(path: Path, offset: int) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.pwrite(descriptor, b"\1", offset)
    finally:
        os.close(descriptor)


def _unpacked(packed: bytes, offset: int) -> bytes:
    unpacker = zlib.decompressobj()
    try:
        request = unpacker.decompress(packed, _LARGEST_REQUEST)
    except zlib.error:
        request = b""
    if not unpacker.eof:
        raise DamagedSpool(f"damaged at byte {offset}")
    return request
