"""What `otel_torch.load()` returns."""

from __future__ import annotations

import functools
import operator
import os
import warnings
from typing import Any

import pyarrow as pa

from otel_torch._report.analysis.report import Report, analyse
from otel_torch._report.readers.source import Request, parse_steps, read
from otel_torch._report.render.as_json import as_json
from otel_torch._report.render.exports import steps_table
from otel_torch._report.render.notebook import as_html
from otel_torch._report.render.terminal import as_text


class LoadedRun:
    """One run's spans, steps and report. docs/reference describes the columns and fields."""

    def __init__(self, analysed: Report) -> None:
        self._analysed = analysed

    @property
    def spans(self) -> pa.Table:
        """A row for each span."""
        return self._analysed.run.spans.table

    @functools.cached_property
    def steps(self) -> pa.Table:
        """A row for each rank and step."""
        return steps_table(self._analysed.run)

    @functools.cached_property
    def report(self) -> dict[str, Any]:
        """What `otel-torch report --json` prints."""
        return as_json(self._analysed)

    def __repr__(self) -> str:
        return as_text(self.report)

    def _repr_html_(self) -> str:
        return as_html(self.report)


def load_run(source: str | os.PathLike[str], run_id: str | None, steps: object) -> LoadedRun:
    request = Request(os.fspath(source), run_id, None if steps is None else _step_range(steps))
    problems: list[Exception] = []
    try:
        reading = read(request, lambda _: None, problems.append)
    finally:
        for problem in problems:
            warnings.warn(f"otel-torch: {problem}", stacklevel=3)  # at the call of `load`
    return LoadedRun(analyse(reading.table, request.steps, reading.notes))


def _step_range(steps: Any) -> range:
    if isinstance(steps, range | slice) and steps.step in (None, 1):
        steps = steps.start, steps.stop
    try:
        if isinstance(steps, tuple | list) and len(steps) == 2:
            steps = ":".join("" if bound is None else str(operator.index(bound)) for bound in steps)
        return parse_steps(steps if isinstance(steps, str) else str(operator.index(steps)))
    except TypeError:
        raise TypeError(f"steps accepts a number, a range or text such as '10:20', not {steps!r}") from None
    except ValueError as error:
        raise ValueError(f"steps {error}") from None
