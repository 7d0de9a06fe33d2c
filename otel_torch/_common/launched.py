"""What traced processes tell whoever may outlive them on their machine: a launcher, or the other ranks.

They share a folder, which `otel-torch run` makes, or else lies in torchrun's. A process that has a status
file leaves its path there. Whoever sees the process die can then add how.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from otel_torch._common import status_file
from otel_torch._common.interrupts import reraise_interrupt

FOLDER_VARIABLE = "_OTEL_TORCH_LAUNCH"
MARK = "traced"
_SUFFIX = ".paths"


def launch_folder() -> Path | None:
    # It is missing on another machine, and is not ours to create there.
    folder = os.environ.get(FOLDER_VARIABLE)
    return Path(folder) if folder and os.path.isdir(folder) else None


def torchrun_folder() -> Path | None:
    """One for each attempt, which may not exist yet. Their parent lasts as long as torchrun's launch."""
    # The variable is LAUNCH/attempt_N/LOCAL_RANK/error.json.
    parents = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
    is_torchruns = len(parents) > 2 and parents[1].name.startswith("attempt_") and os.path.isdir(parents[0])
    return parents[2].absolute() / ".otel-torch" / parents[1].name if is_torchruns else None


def is_torchrun_worker() -> bool:
    """A worker's own children have its variables too, but torchrun gives only the worker a session."""
    return torchrun_folder() is not None and os.getsid(0) == os.getpid()


def report_tracing() -> None:
    if folder := launch_folder():
        with contextlib.suppress(OSError):
            (folder / MARK).touch()


def report_status_files(folder: Path, paths: list[Path]) -> None:
    """The first is the file that the process has mapped, and a second is a copy that may lag behind."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{os.getpid()}{_SUFFIX}").write_text(json.dumps(list(map(str, paths))))
    except OSError:
        reraise_interrupt()


def traced_processes(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob(f"[0-9]*{_SUFFIX}"))


def read_status(folder: Path, pid: int) -> status_file.Status | None:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return status_file.read(_status_files(folder, pid)[-1])
    return None


def report_exit(folder: Path, pid: int, **facts: object) -> None:
    """Add to the status of a process that has ended. `stopped` says whether the launcher ended it."""
    with contextlib.suppress(OSError, ValueError):
        status_file.add_launchers_word(_status_files(folder, pid), facts)


def _status_files(folder: Path, pid: int) -> list[Path]:
    return list(map(Path, json.loads((folder / f"{pid}{_SUFFIX}").read_text())))
