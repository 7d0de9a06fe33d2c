"""Reads Python stacks, and finds the user's own code in them."""

from __future__ import annotations

import re
from typing import Any

from otel_torch._common.user_code import is_library

# `traceback` puts a comma before "in", and `faulthandler` does not.
_FRAME = re.compile(r'File "(.+?)", line (\d{1,9}),? in (\S+)')
_MOST_FRAMES = 5


def code_in(stack: str) -> list[dict[str, Any]]:
    """For a finding's `code`: the user's frames, or else the libraries', innermost first.

    `stack` has its innermost frame last.
    """
    frames = _FRAME.findall(stack)[::-1]
    frames = [frame for frame in frames if not is_library(frame[0])] or frames
    return [{"file": file, "line": int(line), "function": name} for file, line, name in frames[:_MOST_FRAMES]]
