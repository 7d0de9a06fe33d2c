"""A run as the analysis sees it, and what the analysis finds. Times are nanoseconds unless named `_ms`.

An aligned time has had its machine's clock offset taken off. All others are on the machine's own clock.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import numpy as np

from otel_torch._common.names import PASS, Generation, Kind, Phase
from otel_torch._report.spans import Array, Span, Spans

MS: Final = 1_000_000
# Times from different streams and machines disagree by this much, so an operation can seem to start
# just before the one that it waited for ends.
JITTER: Final = MS

# Phases that are no span's name.
OTHER: Final = "other"  # time outside any span
WHOLE_STEP: Final = "step"  # where the clock cannot tell the phases apart

# The work of training, in a step's order. A reward function is the user's own code, so it can be a hotspot.
PHASES: Final = (
    *(Phase.DATA, Phase.ROLLOUT, Generation.PREFILL, Generation.DECODE, Phase.REFERENCE),
    *(Phase.FORWARD, Phase.LOSS, Phase.GRAPH, Phase.BACKWARD, Phase.OPTIMIZER),
)
# The phases whose time follows the size of the model and the batch.
COMPUTE: Final = (Phase.FORWARD, Phase.LOSS, Phase.GRAPH, Phase.BACKWARD)

# Causes of pauses, beside those in `torch.pause.cause`.
EVALUATION: Final = "evaluation"
SETUP: Final = "setup"
STALL: Final = "stall"


class Activity(NamedTuple):
    """One way for a rank to spend time. Each has a column in `RankSteps.times`."""

    kind: str  # work, pause, waiting or communication
    name: str  # of the phase, or the pause's cause


WORK: Final = "work"
PAUSE: Final = "pause"
FIRST_ACTIVITIES: Final = (
    Activity(WORK, OTHER),
    Activity("waiting", "waiting"),  # blocked in a collective that another rank had not reached
    Activity("communication", "communication"),  # blocked in one that all had reached
)
OTHER_COLUMN, WAITING_COLUMN, COMMUNICATION_COLUMN = range(3)


@dataclass(eq=False)
class Attempt:
    id: str
    world_size: int
    machines: dict[int, str]  # by rank
    files_removed: bool
    offsets: dict[str, int] = field(default_factory=dict)  # how far each machine's clock is ahead
    stages: dict[int, int] = field(default_factory=dict)  # by rank; empty without a pipeline
    start: int = 0  # aligned
    end: int = 0
    sample_every: int = 1
    stride: int = 1  # by how much the step number advances
    lost_first_steps: bool = False

    @property
    def rank_count(self) -> int:
        return max(self.world_size, len(self.machines))

    def offset(self, rank: int) -> int:
        return self.offsets.get(self.machines.get(rank, ""), 0)


@dataclass(eq=False)
class Steps:
    """Columns with a row for each step, in order. Rows that sum up unsampled steps come last."""

    number: Array
    attempt: Array  # an index into `Run.attempts`
    start: Array  # aligned: when the last rank began it, since one that began sooner only waited
    duration: Array  # from then until the last rank had finished it
    exported: Array  # false for a row that sums up unsampled steps
    count: Array  # how many steps the row sums up; its times are their means
    median: Array  # the median duration of those steps
    unseen_before: Array  # how many steps ran between the previous exported step and this one
    weight: Array  # how many of the job's steps it stands for, with those of which nothing is known
    typical: Array  # false if it was exported for being unusual, or if better rows stand for the job
    warm_up: Array

    def __len__(self) -> int:
        return len(self.number)

    @property
    def end(self) -> Array:
        return np.asarray(self.start + self.duration)

    @property
    def last_end(self) -> Array:
        """Of the last step that each row sums up."""
        return np.asarray(self.start + (self.duration * self.count).astype(np.int64))

    def measured(self) -> Array:
        """The rows after warm-up, in order of time."""
        rows = np.flatnonzero(~self.warm_up)
        return np.asarray(rows[np.argsort(self.start[rows], kind="stable")])


@dataclass(eq=False)
class RankSteps:
    """Columns with a row for each rank's part of a step or another pass, ordered by step and rank."""

    span: Array  # the row of its span of kind `rank`; for unsampled steps, that of an exported one
    step: Array  # an index into `Steps`; for a pass, that of the step before it, or -1
    rank: Array
    stage: Array  # of a pipeline; only ranks of one stage do the same work
    start: Array
    end: Array  # later than the span's, where time that no span covers follows it
    times: Array  # [row, activity]; each row adds up to its duration
    seen: Array  # [row, activity]: whether there was such a span, however short
    may_wait: Array  # [row, activity]: whether the time may include waiting that no span shows
    transfers: Array  # all time with a transfer under way, hidden by compute or not
    between_calls: Array  # the time outside any span that lies between two collectives
    side_streams: Array  # whether collectives ran beside compute on the device

    def __len__(self) -> int:
        return len(self.span)


@dataclass(eq=False)
class Calls:
    """Columns with a row for each collective's span, in the order of `span`."""

    span: Array
    call: Array  # the same for the spans of one call on all ranks
    group: Array
    peer: Array  # -1 unless it is a send or a receive
    timed: Array  # false if the span covers only the launch
    transfer: Array  # how long the call took once every rank was there; 0 if unknown
    left_early: Array  # it ended before the last rank came, as a buffered send does


class Pause(NamedTuple):
    cause: str
    name: str  # of the span
    detail: str = ""


@dataclass(eq=False)
class Stall:
    """One time that a rank was stuck, however often it said so."""

    span: Span  # its latest report
    attempt: int
    phase: str
    is_waiting: bool  # in a collective
    resumed: int | None  # when it went on, if it did
    pause: Pause | None  # what was under way, if anything


@dataclass(eq=False)
class Process:
    """How a rank ended, or where it was when last heard from."""

    # From its last progress to its end, or to its last heartbeat. See docs/reference/spans.md.
    span: Span
    attempt: int
    outcome: str  # one of `names.Outcome`
    exit_code: int | None  # minus the signal, if one ended it
    was_stopped: bool | None  # by its launcher; None if nobody saw it end


@dataclass(eq=False)
class Contents:
    """Which spans lie in each rank span, and what each span counts as."""

    tops: Array  # the rows of the rank spans, ascending
    offsets: Array  # the spans in `tops[i]` are `rows[offsets[i]:offsets[i + 1]]`
    rows: Array
    loose: Array  # the rows of spans that lie in no rank span
    column: Array  # for each span, its activity's column, or -1


@dataclass(eq=False)
class Run:
    id: str
    spans: Spans
    attempts: list[Attempt]
    attempt_of_label: Array  # from a code of `spans.attempt` to an index into `attempts`
    calls: Calls
    stalls: list[Stall]
    processes: list[Process]
    activities: list[Activity]
    contents: Contents
    steps: Steps
    rank_steps: RankSteps
    passes: RankSteps  # evaluation, and work that no update followed
    host_clock: bool  # an accelerator did the work, but spans have the host's times
    step_time: float = 0  # of a typical step
    unrepresented_steps: float = 0  # unseen steps that no row can stand for

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for attempt in self.attempts for rank in attempt.machines})

    @property
    def steps_run(self) -> float:
        """With those that were not exported."""
        return float(self.steps.weight.sum() + self.unrepresented_steps)

    @property
    def evaluates(self) -> Array:
        """Which of the passes are evaluations."""
        return self.spans.attribute(PASS, self.passes.span).among(Kind.EVAL)

    def columns(self, kind: str, *names: str) -> list[int]:
        """Of the activities of this kind, all or those with these names."""
        wanted = (a.kind == kind and (not names or a.name in names) for a in self.activities)
        return [column for column, is_wanted in enumerate(wanted) if is_wanted]

    def attempt_of(self, rows: Array) -> Array:
        return np.asarray(self.attempt_of_label[self.spans.attempt.codes[rows]])

    def offset_of(self, rows: Array) -> Array:
        """Taken from the spans' times, it aligns them."""
        return clock_offsets(self.spans, self.attempts, self.attempt_of(rows), rows)

    def rows_of_step(self, step: int) -> Array:
        return np.arange(*np.searchsorted(self.rank_steps.step, [step, step + 1]))

    def trace_id(self, row: int) -> str:
        """Of a row of `rank_steps`. A large job's step is several traces."""
        return str(self.spans.trace.at(self.rank_steps.span[row]))

    def per_step_ms(self, total: float) -> float:
        return float(total / max(self.steps_run, 1) / MS)


def clock_offsets(spans: Spans, attempts: list[Attempt], attempt: Array, rows: Array) -> Array:
    table = [[each.offsets.get(machine, 0) for machine in spans.machine.values] for each in attempts]
    return np.asarray(np.array(table, np.int64)[attempt, spans.machine.codes[rows]])


@dataclass
class Finding:
    """`details` hold all that its message is made from. docs/reference/findings.md describes each kind."""

    kind: str
    ranks: list[int]
    phase: str
    cost_ms_per_step: float | None = None
    trace_ids: list[str] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    code: list[dict[str, Any]] = field(default_factory=list)  # file, line and function, likeliest first


class Note(NamedTuple):
    """Something that limits the data."""

    kind: str
    facts: dict[str, Any]
    attempt: int | None = None
