"""Tells the user's own code from that of installed libraries."""

from __future__ import annotations

import functools
import re
import sys
from types import CodeType, FrameType

_LIBRARY = re.compile(r"(^|[/\\])(site-packages|dist-packages|otel_torch|lib[/\\]python[\d.]+)[/\\]|^<")
# Bounds the cost of a call from deep inside a framework.
_MOST_FRAMES = 32


@functools.lru_cache(maxsize=4096)
def is_library(path: str) -> bool:
    return _LIBRARY.search(path) is not None


def calling_line() -> tuple[CodeType, int] | None:
    """The innermost line of the user's that this thread is in. Autograd's own threads have none."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        if not is_library(frame.f_code.co_filename):
            return frame.f_code, frame.f_lineno
        frame = frame.f_back
    return None
