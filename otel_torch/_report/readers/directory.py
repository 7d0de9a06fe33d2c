"""Reads a directory or a file of traces, opening as few files as it can."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from otel_torch._export.disk import run_folder
from otel_torch._report.readers.builder import TableBuilder, newest_run
from otel_torch._report.readers.errors import GIVE_THE_TRACES, SourceError, Vanished
from otel_torch._report.readers.files import find_files, numbered_values, read_documents
from otel_torch._report.readers.formats import Document
from otel_torch._report.readers.otlp import parse_line

_STEPS_IN_NAME = re.compile(r"\.steps-(-?\d+)-(-?\d+)\.jsonl(\.gz)?$")
WRITER_AND_NUMBER = re.compile(r"(rank\d+-[0-9a-f]{8})-(\d{4,})\b")
# A file that is no trace file has a problem on every line.
_MOST_PROBLEMS_IN_A_FILE = 10
_MOST_LISTINGS = 10
_FILES_TO_PEEK_AT = 3


def read_files(
    source: Path, builder: TableBuilder, progress: Callable[[str], None], dumps: set[Path]
) -> None:
    """`dumps` have a reader of their own, though they may be named like trace files."""
    if not (paths := [path for path in find_files(source) if path not in dumps]) and not dumps:
        kinds = "no trace files here (*.jsonl, *.json, or either with .gz), and no Flight Recorder dumps"
        raise SourceError(source, f"{kinds}; {GIVE_THE_TRACES}")
    passed_over = _other_runs_folders(paths, builder)
    if source.is_dir():
        builder.sources_after_a_removal.update(_after_a_removal(paths))
    done = set(dumps)
    for _ in range(_MOST_LISTINGS):
        paths = [path for path in paths if path not in done and path.parent not in passed_over]
        wanted = [path for path in paths if builder.steps is None or _may_hold(path, builder.steps)]
        builder.outside_steps += len(paths) - len(wanted)
        for number, path in enumerate(wanted, 1):
            _read(path, builder, f"reading file {number:,} of {len(wanted):,}", progress)
        done.update(paths)
        vanished = [
            p for p in builder.problems if isinstance(p, Vanished) and not Path(p.source).is_symlink()
        ]
        if not vanished:
            break
        builder.problems = [problem for problem in builder.problems if problem not in vanished]
        paths = find_files(source)
    builder.flush()
    builder.problems.sort(key=lambda problem: (str(problem.source), problem.line or 0))


def _may_hold(path: Path, steps: range) -> bool:
    match = _STEPS_IN_NAME.search(path.name)
    return not match or (int(match[1]) < steps.stop and int(match[2]) >= steps.start)


def _after_a_removal(paths: list[Path]) -> list[Path]:
    """The files of writers that have lost some to `max_disk`. A writer numbers its files from 1."""
    by_writer: dict[str, dict[Path, int]] = defaultdict(dict)
    for path in paths:
        if match := WRITER_AND_NUMBER.match(path.name):
            by_writer[match[1]][path] = int(match[2])
    return [path for own in by_writer.values() if len(set(own.values())) < max(own.values()) for path in own]


def _read(path: Path, builder: TableBuilder, doing: str, progress: Callable[[str], None]) -> None:
    earlier = len(builder.problems)

    def stop_if_hopeless(line: int | None) -> None:
        if sum(problem.source == path for problem in builder.problems[earlier:]) >= _MOST_PROBLEMS_IN_A_FILE:
            raise SourceError(path, "too many problems; the rest of the file is not read", line)

    def on_problem(problem: SourceError) -> None:
        builder.problems.append(problem)
        stop_if_hopeless(problem.line)

    try:
        for line, value in numbered_values(path, on_problem, parse_line):
            builder.add(value, path, line)
            stop_if_hopeless(line)
            progress(f"{doing}, {builder.seen:,} spans so far")
    except SourceError as problem:
        builder.problems.append(problem)


def _other_runs_folders(paths: list[Path], builder: TableBuilder) -> set[Path]:
    """We give each run a folder of its own, so a look at a few lines can rule out all but one."""
    folders: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        folders[path.parent].append(path)
    if len(folders) < 2:
        return set()
    runs = {folder: run for folder, files in folders.items() if (run := own_run(folder, files))}
    if not runs:
        return set()
    wanted = builder.run_id or max(runs.values())[1]
    builder.runs_passed_over |= {run_id for _, run_id in runs.values()} - {wanted}
    return {folder for folder, (_, run_id) in runs.items() if run_id != wanted}


def own_run(folder: Path, files: list[Path]) -> tuple[int, str] | None:
    """When the folder's latest files were begun, and its run; None if it is not a run's own folder."""
    firsts: list[Document] = []
    for path in recently_modified(files):
        with contextlib.suppress(SourceError):
            firsts += islice(read_documents(path), 1)
    run = newest_run(firsts)
    return run if run and run_folder(folder.parent, run[1]) == folder else None


def recently_modified(files: list[Path]) -> list[Path]:
    return sorted(files, key=_modified)[-_FILES_TO_PEEK_AT:]


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0
