"""Remembers a run's name across torchrun's restarts.

The job's store does not always: a script may give each attempt a store or a prefix of its own, or have none.
"""

from __future__ import annotations

from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._common.launched import torchrun_folder

_FILE = "run"


def earlier_run() -> str | None:
    try:
        if folder := torchrun_folder():
            return (folder.parent / _FILE).read_text(encoding="utf-8") or None
    except (OSError, ValueError):
        reraise_interrupt()
    return None


def remember_run(run_id: str) -> None:
    """The first name stays."""
    try:
        if folder := torchrun_folder():
            folder.parent.mkdir(exist_ok=True)
            with (folder.parent / _FILE).open("x", encoding="utf-8") as file:
                file.write(run_id)
    except OSError:
        reraise_interrupt()
