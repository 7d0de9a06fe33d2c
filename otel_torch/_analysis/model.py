"""A run as the report sees it. Times are nanoseconds, on each machine's own clock unless said otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_torch._analysis.spans import Piece, Span

MS = 1_000_000
OTHER = "other"  # the phase of time in no span


class Pause(NamedTuple):
    cause: str
    name: str  # of the span
    detail: str = ""


@dataclass(slots=True, eq=False)
class Share:
    """One rank's share of a step or another pass. Work, pauses, waiting and communication add up to it."""

    piece: Piece
    span: Span  # of kind `rank`
    end: int  # later than the span's, where time that no span covers follows it
    stage: int = 0  # of a pipeline; only ranks of one stage do the same work
    afterwards: Sequence[Span] = ()  # other traces' spans in that time
    work: dict[str, int] = field(default_factory=dict)  # by phase
    pauses: dict[Pause, int] = field(default_factory=dict)
    waiting: int = 0  # blocked in a collective that another rank had not reached
    communication: int = 0  # blocked in one that all had reached
    transfers: int = 0  # all time with a transfer under way, hidden by compute or not
    unsure: frozenset[str] = frozenset()  # phases whose work may include waiting
    side_streams: bool = False  # whether collectives ran beside compute on the device

    @property
    def duration(self) -> int:
        return self.end - self.span.start


@dataclass(slots=True, eq=False)
class Step:
    number: int
    attempt: Attempt
    shares: dict[int, Share]  # by rank
    start: int = 0  # aligned: when the last rank began it, since one that began sooner only waited
    duration: int = 0  # from then until the last had finished it
    weight: float = 1.0  # how many steps of the job it stands for
    typical: bool = True  # false if it was exported for being unusual
    warm_up: bool = False

    @property
    def end(self) -> int:
        return self.start + self.duration

    def trace_id(self, rank: int | None = None) -> str:
        """The trace that holds the rank, since a large job's step is several."""
        return self.shares[rank if rank in self.shares else min(self.shares)].piece.trace_id


@dataclass(eq=False)
class Attempt:
    id: str
    pieces: list[Piece]
    world_size: int
    machines: dict[int, str]  # by rank
    offsets: dict[str, int] = field(default_factory=dict)  # how far each machine's clock is ahead
    stages: dict[int, int] = field(default_factory=dict)  # by rank; empty without a pipeline
    last_arrivals: dict[int, float] = field(default_factory=dict)  # by rank, a share of its collectives
    steps: list[Step] = field(default_factory=list)
    passes: list[Share] = field(default_factory=list)  # evaluation, and work that no update followed
    stalls: list[Stall] = field(default_factory=list)
    steps_run: float = 0  # with those that sampling passed over
    sample_every: int = 1
    start: int = 0  # aligned
    end: int = 0

    def offset(self, rank: int) -> int:
        """Taken from a rank's times, it aligns them."""
        return self.offsets.get(self.machines[rank], 0)


@dataclass(eq=False)
class Stall:
    """One time that a rank was stuck, however often it said so."""

    piece: Piece
    span: Span  # its latest report
    resumed: int | None  # when it went on, if it did


@dataclass(eq=False)
class Run:
    id: str
    attempts: list[Attempt]
    steps: list[Step]
    ranks: list[int]
    measured: list[Step]  # without warm-up
    step_time: float  # of a typical step
    mean_step_time: float  # from the first step's start to the last one's end, over `steps_run`
    steps_run: float

    def per_step_ms(self, total: float) -> float:
        return total / max(self.steps_run, 1) / MS


@dataclass
class Finding:
    kind: str
    ranks: list[int]
    phase: str
    cost_ms_per_step: float | None
    message: str
    trace_ids: list[str]
    steps: list[int] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # what only this kind has
