"""The figures behind the findings: time by rank, the slowest steps, RPC, and what lies outside steps."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from otel_torch import _names
from otel_torch._analysis.excess import phases_of
from otel_torch._analysis.model import MS, OTHER, Run, Share, Step
from otel_torch._analysis.numbers import covered, median
from otel_torch._analysis.spans import Span
from otel_torch._analysis.wording import duration, listed, place
from otel_torch._names import Kind, Phase

_ALWAYS_SHOWN = (Phase.DATA, Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
_IN_ORDER = (Phase.DATA, Phase.FORWARD, Phase.LOSS, Phase.GRAPH, Phase.BACKWARD, Phase.OPTIMIZER)
_LISTED_OUTSIDE_STEPS = (Kind.USER, Kind.SETUP, Kind.PAUSE, Kind.RANK, Kind.MODULE, Kind.PHASE)
_SLOWEST = 5


@dataclass
class RankTimes:
    """Means for a step, after warm-up."""

    rank: int
    machine: str
    phases_ms: dict[str, float | None]  # work alone; None for a phase that was never seen
    working_ms: float
    paused_ms: float
    waiting_ms: float
    communication_ms: float
    hidden_communication_ms: float


@dataclass
class SlowStep:
    step: int
    duration_ms: float
    ranks: list[int]
    cause: str
    trace_id: str


@dataclass
class CallTimes:
    name: str
    node_id: int | None
    calls: int = 0
    self_ms: float = 0
    total_ms: float = 0
    mean_ms: float = 0

    def add(self, span: Span, in_children: int) -> None:
        time = span.number(_names.BUSY_NS) or span.end - span.start
        self.calls += max(1, span.number(_names.CALLS) or 1)
        self.total_ms += time / MS
        self.self_ms += max(0, time - in_children) / MS
        self.mean_ms = self.total_ms / self.calls


def ordered_phases(run: Run) -> list[str]:
    seen = phases_of(run)
    standard = [phase for phase in _IN_ORDER if phase in seen or phase in _ALWAYS_SHOWN]
    return [*standard, *sorted(set(seen) - {*standard, OTHER}), OTHER]


def rank_times(run: Run) -> list[RankTimes]:
    shares: dict[int, list[tuple[Share, float]]] = defaultdict(list)
    for step in run.measured:
        for rank, share in step.shares.items():
            shares[rank].append((share, step.weight))
    phases = ordered_phases(run)
    return [_rank_times(rank, shares[rank], phases) for rank in sorted(shares)]


def _rank_times(rank: int, shares: list[tuple[Share, float]], phases: list[str]) -> RankTimes:
    work: dict[str, float] = defaultdict(float)
    paused = waiting = communication = transfers = 0.0
    for share, weight in shares:
        for phase, time in share.work.items():
            work[phase] += time * weight
        paused += sum(share.pauses.values()) * weight
        waiting += share.waiting * weight
        communication += share.communication * weight
        transfers += share.transfers * weight
    scale = MS * sum(weight for _, weight in shares)
    return RankTimes(
        rank,
        shares[-1][0].piece.process.machine,
        {phase: work[phase] / scale if phase in work else None for phase in phases},
        sum(work.values()) / scale,
        paused / scale,
        waiting / scale,
        communication / scale,
        max(0, transfers - communication) / scale,
    )


def slowest_steps(run: Run) -> list[SlowStep]:
    # Enough steps to know what is usual, whatever the run's size.
    typical = [step for step in run.measured if step.typical] or run.measured
    sample = typical[:: 1 + sum(len(step.shares) for step in typical) // 5000]
    times: dict[int, list[Counter[str]]] = defaultdict(list)
    for step in sample:
        for share in step.shares.values():
            times[share.stage].append(_uses(share))
    usual = {
        (stage, use): median(uses[use] for uses in rows)
        for stage, rows in times.items()
        for use in set().union(*rows)
    }
    slowest = sorted(run.measured, key=lambda step: -step.duration)[:_SLOWEST]
    return [_slow_step(run, step, usual) for step in slowest]


def _uses(share: Share) -> Counter[str]:
    uses = Counter({place(phase): time for phase, time in share.work.items()})
    for pause, time in share.pauses.items():
        uses[f"in a pause ({pause.cause})"] += time
    uses["in communication"] = share.communication
    return uses


def _slow_step(run: Run, step: Step, usual: dict[tuple[int, str], float]) -> SlowStep:
    excess = {
        (rank, use): time - usual.get((share.stage, use), 0)
        for rank, share in step.shares.items()
        for use, time in _uses(share).items()
    }
    (worst, use), most = max(excess.items(), key=lambda item: item[1])
    ranks = sorted(rank for (rank, other), time in excess.items() if other == use and time >= most / 2)
    if most < max(0.05 * run.step_time, (step.duration - run.step_time) / 4):
        ranks, cause = [], "no single cause"
    else:
        who = "every rank" if len(ranks) == len(run.ranks) > 1 else listed("rank", ranks)
        cause = f"{who}: {duration(most)} more than usual {use}"
    return SlowStep(step.number, step.duration / MS, ranks, cause, step.trace_id(worst))


def call_times(run: Run) -> tuple[list[CallTimes], list[CallTimes]]:
    """RPC by call path, as PyTorch's profiler names it; and the other spans outside any step, by name."""
    rpc: dict[tuple[str, int | None], CallTimes] = {}
    outside: dict[tuple[str, int | None], CallTimes] = {}
    pieces = [piece for attempt in run.attempts for piece in attempt.pieces]
    calls = [(piece, span) for piece in pieces for span in piece.spans.values() if span.kind == Kind.RPC]
    remote = {piece.trace_id for piece, _ in calls}
    # By its length alone, since another machine's clock timed it.
    served = {(p.trace_id, span.parent_id): span.end - span.start for p, span in calls if span.is_server}
    in_steps = {share.piece for step in run.steps for share in step.shares.values()}
    for piece in pieces:
        if piece in in_steps and piece.trace_id not in remote:
            continue
        children: dict[int, list[Span]] = defaultdict(list)
        for span in piece.spans.values():
            children[span.parent_id].append(span)
        for span in piece.spans.values():
            if name := _call_path(span):
                table, key = rpc, (name, piece.node_id)
            elif span.step is None and span.kind in _LISTED_OUTSIDE_STEPS:
                table, key = outside, (span.text(_names.PASS) or span.name, None)
            else:
                continue
            inside = ((max(c.start, span.start), min(c.end, span.end)) for c in children[span.span_id])
            in_children = served.get((piece.trace_id, span.span_id)) or covered(inside)
            table.setdefault(key, CallTimes(*key)).add(span, in_children)
    return (
        sorted(rpc.values(), key=lambda row: (row.name, row.node_id or 0)),
        sorted(outside.values(), key=lambda row: -row.total_ms),
    )


def _call_path(span: Span) -> str:
    path, name = span.text(_names.RPC_PATH), span.text(_names.PASS) or span.name
    if span.kind == Kind.RPC:
        if span.is_server and path:
            return path
        method = span.text(_names.RPC_METHOD) or name
        ends = f"{span.text(_names.RPC_CALLER)} -> {span.text(_names.RPC_CALLEE)}"
        name = f"{span.text(_names.RPC_MODE) or 'rpc'}#{method}({ends})"
    elif not path:
        return ""
    return f"{path}#remote_op: {name}" if path else name
