"""What a reader must know about the data before trusting the report."""

from __future__ import annotations

from collections.abc import Iterator

from otel_torch import _names
from otel_torch._analysis.model import MS, Attempt, Run
from otel_torch._analysis.wording import capital, counted, duration, listed
from otel_torch._names import Kind

# Collectives end this close together even on a busy machine, so a smaller offset may be none.
_SKEW = 5 * MS


def caveats(run: Run) -> Iterator[str]:
    for number, attempt in enumerate(run.attempts, 1):
        prefix = f"Attempt {number}: " if len(run.attempts) > 1 else ""
        for check in (_sampling, _missing_ranks, _clocks, _side_streams, _errors):
            yield from (prefix + note for note in check(attempt))
    shares = [share for step in run.steps for share in step.shares.values()]
    if len(run.ranks) > 1 and (unsure := {phase for share in shares for phase in share.unsure}):
        yield (
            f"Not every collective was timed, so {' and '.join(sorted(unsure))} may include waiting for "
            "other ranks, and a straggler there may go unseen."
        )
    if left_out := sum(share.span.number(_names.LEFT_OUT_SPANS) or 0 for share in shares):
        yield f"The cap on a trace's size left out {counted(left_out, 'span')}; their time counts as work."


def _sampling(attempt: Attempt) -> Iterator[str]:
    seen = len(attempt.steps)
    unusual = sum(not step.typical for step in attempt.steps)
    weighed = f" {counted(unusual, 'step')} kept for being slow or failed count once each." if unusual else ""
    if attempt.sample_every > 1:
        yield (
            f"The run is sampled, one step in {attempt.sample_every}: {seen:,} of about "
            f"{counted(attempt.steps_run, 'step')} are here, and costs are estimates.{weighed}"
        )
    elif attempt.steps_run > seen:
        yield f"Steps are missing: {seen:,} of {attempt.steps_run:,.0f} are here.{weighed}"


def _missing_ranks(attempt: Attempt) -> Iterator[str]:
    if silent := set(range(attempt.world_size)) - attempt.machines.keys():
        yield f"Ranks are missing: no spans came from {listed('rank', silent)}, of {attempt.world_size}."
    # A rank may find a step slow that its peers do not, so only sampled steps must be whole.
    whole = [step for step in attempt.steps if step.typical]
    last = {rank: place for place, step in enumerate(whole) for rank in step.shares}
    if early := [rank for rank, place in last.items() if place < len(whole) - 1]:
        yield (
            f"The data is cut short: that of {listed('rank', early)} ends as early as step "
            f"{whole[min(last.values())].number}, the rest at step {whole[-1].number}."
        )
    if partial := sum(len(step.shares) < len(last) for step in whole[: min(last.values(), default=0)]):
        yield f"Some ranks are missing from {counted(partial, 'step')}."


def _clocks(attempt: Attempt) -> Iterator[str]:
    machines = set(attempt.machines.values())
    if attempt.offsets:
        machine, offset = max(attempt.offsets.items(), key=lambda item: abs(item[1]))
        if abs(offset) >= _SKEW:
            yield (
                f"Clocks are skewed: that of {machine} is {duration(abs(offset))} "
                f"{'ahead of' if offset > 0 else 'behind'} the first machine's. This report corrects for it; "
                "Jaeger and Tempo do not."
            )
    if len(machines) > 1 and attempt.steps and (unknown := machines - attempt.offsets.keys()):
        yield f"No matched collectives show the clock offset of {counted(len(unknown), 'machine')}."


def _side_streams(attempt: Attempt) -> Iterator[str]:
    if attempt.last_arrivals and any(s.side_streams for step in attempt.steps for s in step.shares.values()):
        rank, share = max(attempt.last_arrivals.items(), key=lambda item: item[1])
        is_habit = share >= max(0.5, 1.5 / len(attempt.machines))
        yield (
            "Collectives ran on streams of their own, so waiting and unhidden communication are "
            "estimates. For a rank that is slow in forward or backward, the cost is a lower bound."
        ) + (f" Rank {rank} came last to {share:.0%} of its collectives." if is_habit else "")


def _errors(attempt: Attempt) -> Iterator[str]:
    failed = [
        (span.end - attempt.offset(piece.rank), piece.rank, span)
        for piece in attempt.pieces
        for span in piece.spans.values()
        if span.error is not None and span.kind != Kind.STALL
    ]
    if failed:
        _, rank, span = min(failed, key=lambda item: item[0])
        step = "" if span.step is None else f" of step {span.step}"
        error = (span.error or span.text(_names.ERROR_TYPE) or "no message").splitlines()[0][:200]
        yield capital(
            f"{counted(len(failed), 'span')} failed, first {span.name}{step} on rank {rank}: {error}"
        )
