"""Loads one run from files, reading as few of them as it can."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from otel_torch._analysis.files import (
    CutShort,
    SourceError,
    Vanished,
    find_files,
    numbered_documents,
    read_documents,
)
from otel_torch._analysis.formats import SHAPE_ERRORS, Document, shape_problem
from otel_torch._analysis.spans import UNNAMED, SpanStore, newest_run
from otel_torch._analysis.streaming import parse_lazily
from otel_torch._analysis.wording import counted, joined
from otel_torch._export.disk import run_folder

NO_STEPS = "the run has no step in the range given to --steps"

_STEPS_IN_NAME = re.compile(r"\.steps-(-?\d+)-(-?\d+)\.jsonl(\.gz)?$")
# A file that is no trace file has a problem on every line.
_MOST_PROBLEMS_IN_A_FILE = 10
_MOST_LISTINGS = 10
_FILES_TO_PEEK_AT = 3
_MOST_SHOWN = 5


@dataclass
class Loaded:
    store: SpanStore
    problems: list[SourceError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    trace_url: str | None = None  # with {trace_id}

    def choose_run(self, source: str) -> str:
        """The run asked for, or the newest. Raises `SourceError` if there is none."""
        store = self.store
        found = list(store.run_ends())
        others = [*found, *sorted(store.runs_passed_over - set(found))]
        if store.run_id in found or (store.run_id is None and found):
            chosen = store.run_id or found[0]
            if others := [run_id for run_id in others if run_id not in (chosen, UNNAMED)]:
                self.notes.append(f"Other runs here, for --run: {_some(others)}.")
            return chosen
        if store.outside_steps:
            raise SourceError(source, NO_STEPS)
        if others:
            raise SourceError(source, f"no run is named {store.run_id!r}; the runs are {_some(others)}")
        cause = "no spans from otel-torch" if store.run_id is None else f"no run is named {store.run_id!r}"
        raise SourceError(
            source, cause + (f", only {counted(store.foreign, 'other span')}" if store.foreign else "")
        )


def _some(names: list[str]) -> str:
    rest = [f"{len(names) - _MOST_SHOWN} more"] if len(names) > _MOST_SHOWN else []
    return joined([*map(repr, names[:_MOST_SHOWN]), *rest])


def load_files(
    source: Path, run_id: str | None, steps: range | None, progress: Callable[[str], None]
) -> Loaded:
    loaded = Loaded(SpanStore(run_id, steps))
    if not (paths := find_files(source)):
        raise SourceError(source, "no trace files here (*.jsonl, *.json, or either with .gz)")
    passed_over = _other_runs_folders(paths, loaded.store)
    done: set[Path] = set()
    for _ in range(_MOST_LISTINGS):
        paths = [path for path in paths if path not in done and path.parent not in passed_over]
        wanted = [path for path in paths if steps is None or _may_hold(path, steps)]
        loaded.store.outside_steps += len(paths) - len(wanted)
        problems = []
        for number, path in enumerate(wanted, 1):
            problems += _read(path, loaded.store, f"reading file {number:,} of {len(wanted):,}", progress)
        done.update(paths)
        vanished = [p for p in problems if isinstance(p, Vanished) and not Path(p.source).is_symlink()]
        loaded.problems += [problem for problem in problems if problem not in vanished]
        if not vanished:
            break
        paths = find_files(source)
    if cut := [problem for problem in loaded.problems if isinstance(problem, CutShort)]:
        more = f" So are {counted(len(cut) - 1, 'other file')}." if len(cut) > 1 else ""
        loaded.notes.append(f"{cut[0]}, as when a job is killed or still running.{more}")
    return loaded


def _may_hold(path: Path, steps: range) -> bool:
    match = _STEPS_IN_NAME.search(path.name)
    return not match or (int(match[1]) < steps.stop and int(match[2]) >= steps.start)


def _read(path: Path, store: SpanStore, doing: str, progress: Callable[[str], None]) -> list[SourceError]:
    problems: list[SourceError] = []

    def note(problem: SourceError) -> None:
        problems.append(problem)
        if len(problems) == _MOST_PROBLEMS_IN_A_FILE:
            raise SourceError(path, "too many problems; the rest of the file is not read", problem.line)

    try:
        for line, document in numbered_documents(path, note, parse_lazily):
            try:
                store.add(document)
            except SHAPE_ERRORS as error:
                note(SourceError(path, shape_problem(error), line))
            progress(f"{doing}, {store.seen:,} spans so far")
    except SourceError as problem:
        problems.append(problem)
    return problems


def _other_runs_folders(paths: list[Path], store: SpanStore) -> set[Path]:
    """We give each run a folder of its own, so a look at a few lines can rule out all but one."""
    folders: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        folders[path.parent].append(path)
    if len(folders) < 2:
        return set()
    runs = {folder: run for folder, files in folders.items() if (run := _peek(folder, files))}
    if not runs:
        return set()
    wanted = store.run_id or max(runs.values())[1]
    store.runs_passed_over |= {run_id for _, run_id in runs.values()} - {wanted}
    return {folder for folder, (_, run_id) in runs.items() if run_id != wanted}


def _peek(folder: Path, files: list[Path]) -> tuple[int, str] | None:
    """When the folder's latest files were begun, and its run; None if it is not a run's own folder."""
    firsts: list[Document] = []
    for path in sorted(files, key=_modified)[-_FILES_TO_PEEK_AT:]:
        with contextlib.suppress(SourceError):
            firsts += islice(read_documents(path), 1)
    run = newest_run(firsts)
    return run if run and run_folder(folder.parent, run[1]) == folder else None


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0
