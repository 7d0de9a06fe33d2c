"""Shows progress on long work, on stderr."""

from __future__ import annotations

import sys
import time

from rich.console import Console
from rich.status import Status
from rich.text import Text

from otel_torch._report.render.wording import printable

_FIRST_S, _TERMINAL_S, _LOG_S = 1.0, 0.2, 10.0


class Progress:
    """Says nothing about short work. On a terminal it rewrites one line; in a log it adds a few."""

    def __init__(self) -> None:
        self._first = self._next = time.monotonic() + _FIRST_S
        self._status = Status("", console=Console(stderr=True)) if sys.stderr.isatty() else None

    def __call__(self, doing: str) -> None:
        if (now := time.monotonic()) < self._next:
            return
        self._next = now + (_TERMINAL_S if self._status else _LOG_S)
        line = f"otel-torch: {printable(doing)}"
        if self._status:
            self._status.update(Text(line))
            self._status.start()
        else:
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._status:
            self._status.stop()
            self._next = self._first  # whatever comes next may be long, and tell of itself only once
