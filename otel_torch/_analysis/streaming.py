"""Parses a line's spans one at a time, as they are used.

A whole line's objects outgrow the processor's cache, and scatter those that we keep among them.
Reading a large run that way takes twice as long.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from otel_torch._analysis.files import json_problem
from otel_torch._analysis.formats import SHAPE_ERRORS, NotTraces

_OPENING, _CLOSING = '"spans":[', "]}]}]}"
_decode = json.JSONDecoder().raw_decode


def parse_lazily(line: str) -> Any:
    """As `json.loads`, but if the line ends with its only list of spans, as ours do, that is an iterator.

    The iterator raises `NotTraces` where it meets damage.
    """
    if line.endswith("}" + _CLOSING) and line.count(_OPENING) == 1:
        start = line.index(_OPENING) + len(_OPENING)
        with contextlib.suppress(*SHAPE_ERRORS):
            document = json.loads(line[:start] + _CLOSING)
            scope = document["resourceSpans"][-1]["scopeSpans"][-1]
            if scope["spans"] == [] and line[start] == "{":
                scope["spans"] = _spans(line, start)
                return document
    return json.loads(line)


def _spans(line: str, position: int) -> Iterator[Any]:
    try:
        while True:
            span, position = _decode(line, position)
            yield span
            if not line.startswith(",{", position):
                break
            position += 1
        if line[position:] != _CLOSING:
            # Spaced unusually, or damaged. The spans that come again are known by their ids.
            for part in json.loads(line)["resourceSpans"]:
                yield from (span for scope in part["scopeSpans"] for span in scope.get("spans", ()))
    except (ValueError, RecursionError) as error:
        raise NotTraces(json_problem(error)) from None
