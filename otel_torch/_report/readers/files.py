"""Finds trace files and reads them, whatever wrote them: we, the Collector, Jaeger or Tempo."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from otel_torch._common import status_file
from otel_torch._report.readers.errors import GIVE_THE_TRACES, CutShort, OnProblem, SourceError, Vanished
from otel_torch._report.readers.formats import SHAPE_ERRORS, Document, documents_in, shape_problem
from otel_torch._report.readers.status import as_document, is_status_file

# The most that OTLP advises a receiver to accept in one request.
MAX_DOCUMENT_BYTES = 64 * 2**20
# Of arrays and maps in an attribute's value.
MAX_NESTING = 32
TOO_DEEP = f"values are nested more than {MAX_NESTING} levels deep"
_TOO_LARGE = f"larger than {MAX_DOCUMENT_BYTES >> 20} MiB, the limit for one document"

_TRACE_FILE = re.compile(r"[^.].*\.(jsonl?|ndjson)(\.gz)?", re.IGNORECASE | re.DOTALL)
_GZIP, _ZSTD, _ZIP = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\x03\x04"
# A crash can leave zeros at the end of a file, and `cat` a byte order mark in the middle.
_PADDING = " \t\r\n\0\ufeff"
_BLANK = re.compile(f"[{_PADDING}]*")
_UNFINISHED_TOKEN = re.compile(r"[\w.+\\-]{0,12}")


Parse = Callable[[str], Any]


def find_files(source: Path) -> list[Path]:
    """The file itself, or the trace files anywhere under a directory, in order of name."""
    try:
        if source.is_dir():
            found = (
                path for path in source.rglob("*") if _TRACE_FILE.fullmatch(path.name) or is_status_file(path)
            )
            return sorted(path for path in found if not path.is_dir())
        source.stat()
    except OSError as error:
        advice = (
            "run this as a user who may read it" if isinstance(error, PermissionError) else GIVE_THE_TRACES
        )
        raise SourceError(source, f"{error.strerror or error}; {advice}") from None
    return [source]


def _raise_unless_cut_short(problem: SourceError) -> None:
    if not isinstance(problem, CutShort):
        raise problem from None


def read_documents(path: Path, on_problem: OnProblem = _raise_unless_cut_short) -> Iterator[Document]:
    """Each OTLP JSON `TracesData` in the file.

    By default a last line cut short is passed over and any other problem raises `SourceError`.
    If `on_problem` returns instead, reading goes on with the next line where it can.
    """
    return (document for _, document in numbered_documents(path, on_problem))


def numbered_documents(path: Path, on_problem: OnProblem) -> Iterator[tuple[int, Document]]:
    """As `read_documents`, with the line on which each starts."""
    for line, value in numbered_values(path, on_problem, json.loads):
        try:
            documents = list(documents_in(value))
        except SHAPE_ERRORS as error:
            on_problem(SourceError(path, shape_problem(error), line))
        else:
            yield from ((line, document) for document in documents)


def numbered_values(path: Path, on_problem: OnProblem, parse: Parse) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the file, with its line. `parse` reads those that take one line."""
    line = 0
    try:
        for line, value in (_status if is_status_file(path) else _values)(path, on_problem, parse):
            yield line, value
    except EOFError:
        on_problem(CutShort(path, "the file is cut short", line + 1))
    except FileNotFoundError:
        on_problem(Vanished(path, "no such file"))
    except (gzip.BadGzipFile, zlib.error) as error:
        on_problem(SourceError(path, f"damaged gzip data ({error})", line + 1))
    except UnicodeError as error:
        on_problem(SourceError(path, f"damaged text ({error})", line + 1))
    except OSError as error:
        on_problem(SourceError(path, error.strerror or str(error)))


def _status(path: Path, on_problem: OnProblem, parse: Parse) -> Iterator[tuple[int, Any]]:
    try:
        document = as_document(status_file.read(path))
    except SHAPE_ERRORS as error:
        on_problem(SourceError(path, f"a damaged status file: {shape_problem(error)}"))
    else:
        yield 1, document


def _values(path: Path, on_problem: OnProblem, parse: Parse) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        head = stream.peek(8)[:8]
        if _ZSTD in (head[:4], head[4:]):
            on_problem(SourceError(path, "compressed with zstd, which is not read; use gzip or nothing", 1))
        elif head.startswith(_ZIP):
            on_problem(SourceError(path, "a zip archive; unpack it first", 1))
        elif head[:1] == b"\0" and head[4:5] == b"\n":
            yield from _protobuf_messages(stream, path, on_problem)
        else:
            wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            # A stray byte in a name should not cost the line; anywhere else it fails as JSON.
            text = io.TextIOWrapper(stream, "utf-16" if wide else "utf-8", errors="replace")
            with text:
                yield from _json_lines(text, path, on_problem, parse)


def _json_lines(
    text: io.TextIOWrapper, path: Path, on_problem: OnProblem, parse: Parse
) -> Iterator[tuple[int, Any]]:
    unfinished = 0  # the number of a line that is only excused if it proves to be the last
    first = True
    for number, raw in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_BYTES + 1), ""), 1):
        if len(raw) > MAX_DOCUMENT_BYTES:
            on_problem(SourceError(path, f"{_TOO_LARGE}; the rest of the file is not read", number))
            return
        if not (line := raw.strip(_PADDING)):
            continue
        if unfinished:
            on_problem(SourceError(path, "not JSON: the line ends in the middle of a value", unfinished))
            unfinished = 0
        if first and len(line) < 200 and line[0] in "{[" and line[-1] in "{[,":
            yield from _json_text(raw + text.read(MAX_DOCUMENT_BYTES), number, path, on_problem)
            return
        first = False
        try:
            value = parse(line)
        except (ValueError, RecursionError) as error:
            if _ends_early(error):
                unfinished = number
            else:
                on_problem(SourceError(path, json_problem(error), number))
        else:
            yield number, value
    if unfinished:
        on_problem(CutShort(path, "the last line is cut short", unfinished))


def _json_text(text: str, line: int, path: Path, on_problem: OnProblem) -> Iterator[tuple[int, Any]]:
    """Values that are laid out over many lines."""
    if len(text) > MAX_DOCUMENT_BYTES:
        on_problem(SourceError(path, f"{_TOO_LARGE}; `jq -c` puts each on a line of its own", line))
        return
    try:
        for offset, value in json_values(text):
            yield line + offset, value
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        cut = _ends_early(error)
        on_problem(
            CutShort(path, "the file is cut short", line)
            if cut
            else SourceError(path, json_problem(error), line)
        )


def json_values(text: str) -> Iterator[tuple[int, Any]]:
    """JSON values that follow one another, each with the number of lines before it."""
    decoder = json.JSONDecoder(parse_constant=str)
    lines = counted = end = 0
    while (blank := _BLANK.match(text, end)) and (start := blank.end()) < len(text):
        lines += text.count("\n", counted, start)
        counted = start
        value, end = decoder.raw_decode(text, start)
        yield lines, value


def _ends_early(error: Exception) -> bool:
    if not isinstance(error, json.JSONDecodeError) or error.pos == 0 or error.msg == "Extra data":
        return False
    rest = error.doc[error.pos :].rstrip()
    return error.msg.startswith("Unterminated string") or bool(_UNFINISHED_TOKEN.fullmatch(rest))


def json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + 20]
        return f"not JSON: {error.msg.removesuffix(' at').lower()} at column {error.colno}, found {found!r}"
    return TOO_DEEP if isinstance(error, RecursionError) else f"not JSON: {error}"


def _protobuf_messages(stream: Any, path: Path, on_problem: OnProblem) -> Iterator[tuple[int, Any]]:
    """The Collector's `format: proto`: each message follows its length. Messages count as lines."""
    from google.protobuf.json_format import MessageToDict
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    for number, prefix in enumerate(iter(lambda: stream.read(4), b""), 1):
        if (size := int.from_bytes(prefix, "big")) > MAX_DOCUMENT_BYTES:
            on_problem(SourceError(path, _TOO_LARGE, number))
            return
        if len(content := stream.read(size)) < size:
            raise EOFError
        try:
            message = TracesData.FromString(content)
        except DecodeError:
            on_problem(SourceError(path, "not an OTLP traces message", number))
        else:
            yield number, MessageToDict(message)
