"""What goes wrong while reading."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from otel_torch._report.render.wording import some_names

NO_STEPS = "the run has no step in the range given to --steps; widen it, or leave it out"

# What to do next, for the mistakes that several readers meet.
GIVE_THE_TRACES = "give the directory that the job wrote to, which is ./traces unless it set --directory"
GIVE_THE_QUERY_API = "give the address of Jaeger's query API (port 16686) or Tempo's (port 3200)"
COPY_AGAIN = "if it is a copy, copy it again from where the job wrote it"


class SourceError(Exception):
    """Traces could not be read. The message names the file or URL, the line if there is one, and why.

    One that ends a command also says, after a semicolon, what to do next.
    """

    def __init__(self, source: Path | str, cause: str, line: int | None = None) -> None:
        super().__init__(f"{source}, line {line}: {cause}" if line else f"{source}: {cause}")
        self.source, self.cause, self.line = source, cause, line


class CutShort(SourceError):
    """The file ends in the middle of a line, as when its writer was killed or is still at work."""


class Vanished(SourceError):
    """The file is gone. A running job renames and compresses its files, so list them again."""


OnProblem = Callable[[SourceError], None]


def no_such_run(run_id: str | None, runs: list[str]) -> str:
    return f"no run is named {run_id!r}; the runs are {some_names(runs)}; choose one, or none for the newest"
