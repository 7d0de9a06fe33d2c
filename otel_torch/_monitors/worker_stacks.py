"""Tells a process that waits for a batch where its loader's worker is stuck.

A stuck worker sends no batch on which its samples could travel. So it keeps its stack in a file in memory,
which its parent finds through /proc. That needs nothing set up beforehand, and leaves nothing behind.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import TypeAlias

from otel_torch._monitors.frames import Place

# A frame's file, line and function.
Line: TypeAlias = tuple[str, int | None, str]

_NAME = "otel-torch-stack"
# A worker that is quicker than this over each batch never makes the file.
_SLOW_S = 0.5


def lines_of(places: list[Place]) -> list[Line]:
    """Outermost first."""
    return [(code.co_filename, line, code.co_name) for code, line, _ in reversed(places)]


class WorkerStack:
    """The worker's side. Its sampler calls `show`."""

    def __init__(self) -> None:
        self._file: int | None = None
        self._shown = ""
        self.restart()

    def restart(self) -> None:
        """The worker has finished a batch, or has none to work on."""
        self._busy_since = monotonic()

    def show(self, places: list[Place]) -> None:
        since = self._busy_since
        text = json.dumps([since, lines_of(places)]) if monotonic() - since >= _SLOW_S else ""
        if text == self._shown:
            return
        self._shown = text
        # Only Linux has such files, and the worker may have used up its descriptors.
        with suppress(AttributeError, OSError):
            if self._file is None:
                self._file = os.memfd_create(_NAME)
            os.pwrite(self._file, f"{text}\n".encode(), 0)


def slowest_stack(pids: Iterable[int]) -> list[Line]:
    """Of the worker that has been longest on one batch, since batches are handed out in order."""
    shown = filter(None, map(_read, pids))
    return min(shown, key=lambda each: each[0], default=(0, []))[1]


def _read(pid: int) -> tuple[float, list[Line]] | None:
    # Workers end, and open and close files, while we look.
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError, ValueError):
                if os.readlink(link).startswith(f"/memfd:{_NAME} "):
                    since, lines = json.loads(link.read_bytes().partition(b"\n")[0])
                    return since, lines
    return None
