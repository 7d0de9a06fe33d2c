"""Puts each note on the data into words."""

from __future__ import annotations

from collections.abc import Callable

from otel_torch._report.analysis.report import Report
from otel_torch._report.model import OTHER
from otel_torch._report.render.wording import (
    NO_SPAN,
    capital,
    counted,
    duration,
    joined,
    listed,
    ranges,
    some_names,
)


def notes(report: Report) -> list[str]:
    numbered = len(report.run.attempts) > 1
    return [
        (f"Attempt {attempt + 1}: " if numbered and attempt is not None else "") + _BY_KIND[kind](**facts)
        for kind, facts, attempt in report.notes
    ]


def _sampled(every: int, seen: int, run: float, unusual: int, none_typical: bool) -> str:
    text = f"The run is sampled, one step in {every}: {seen:,} of about {counted(run, 'step')} are here"
    if none_typical:
        return f"{text}. They are slower than the rest, so the tables of phases do not show a typical step."
    weighed = f" {counted(unusual, 'step')} kept for being slow or failed count once each." if unusual else ""
    return f"{text}, and costs are estimates.{weighed}"


def _lost_to(removed: bool) -> str:
    return "max_disk removed them" if removed else "they were dropped on the way, as by a full queue"


def _side_streams(last_rank: int | None, share: float) -> str:
    return (
        "Collectives ran on streams of their own, so waiting and unhidden communication are estimates. "
        "For a rank that is slow in forward or backward, the cost is a lower bound."
    ) + ("" if last_rank is None else f" Rank {last_rank} came last to {share:.0%} of its collectives.")


def _untimed_collectives(phases: list[str]) -> str:
    where = joined([f"the time {NO_SPAN}" if phase == OTHER else phase for phase in phases])
    return (
        f"Not every collective was timed, so {where} may include waiting for other ranks, and a straggler "
        "there may go unseen."
    )


def _failed_spans(count: int, name: str, step: int | None, rank: int, error: str) -> str:
    first = f"{name}{'' if step is None else f' of step {step}'} on rank {rank}"
    return capital(
        f"{counted(count, 'span')} failed, first {first}: {(error or 'no message').splitlines()[0][:200]}"
    )


# Each takes a note's facts as its arguments.
_BY_KIND: dict[str, Callable[..., str]] = {
    "host_clock": lambda: (
        "An accelerator was in use whose time cannot be read (ROCm, XPU or MPS), so spans have the host's "
        "clock. A phase then shows where the host waited for the device, and not what took the time. This "
        "report compares only whole steps, and blames no phase."
    ),
    "sampled": _sampled,
    "sampled_with_totals": lambda every, seen, run: (
        f"The run is sampled, one step in {every}: {seen:,} of {counted(run, 'step')} are here. The "
        "others count by their totals."
    ),
    "first_steps_removed": lambda first, last_removed: (
        f"Steps up to {last_removed} are gone: max_disk removed them. The report begins at step {first}."
    ),
    "missing_steps": lambda seen, run, gaps, removed: (
        f"Steps are missing: {seen:,} of {run:,.0f} are here, without {ranges('step', gaps)}: "
        f"{_lost_to(removed)}."
    ),
    "missing_ranks": lambda ranks, world_size: (
        f"Ranks are missing: no spans came from {listed('rank', ranks)}, of {world_size}."
    ),
    "ranks_cut_short": lambda ranks, first, last: (
        f"The data is cut short: that of {listed('rank', ranks)} ends as early as step {first}, the rest "
        f"at step {last}."
    ),
    "partial_steps": lambda steps, removed: (
        f"Some ranks are missing from {counted(len(steps), 'step')} ({listed('step', steps)}): "
        f"{_lost_to(removed)}."
    ),
    "skew": lambda machine, offset: (
        f"Clocks are skewed: that of {machine} is {duration(abs(offset))} "
        f"{'ahead of' if offset > 0 else 'behind'} the first machine's. This report corrects for it; "
        "Jaeger and Tempo do not."
    ),
    "unknown_offsets": lambda machines: (
        f"No matched collectives show the clock offset of {counted(machines, 'machine')}."
    ),
    "side_streams": _side_streams,
    "untimed_collectives": _untimed_collectives,
    "failed_spans": _failed_spans,
    "left_out": lambda spans: (
        f"The cap on a trace's size left out {counted(spans, 'span')}; their time counts as work."
    ),
    "other_runs": lambda runs: f"Other runs here, for --run: {some_names(runs)}.",
    "files_cut_short": lambda first, count: (
        f"{first}, as when a job is killed or still running."
        + f" So are {counted(count - 1, 'other file')}." * (count > 1)
    ),
    "unreadable": lambda first, count: (
        f"Input that could not be read was left out in {counted(count, 'place')}, first {first}"
    ),
    "stale_dumps": lambda ranks: (
        f"The Flight Recorder dumps of {listed('rank', ranks)} are of an earlier moment than the rest, and "
        "were left out."
    ),
    "older_dumps": lambda first, count: (
        f"{capital(counted(count, 'older set'))} of Flight Recorder dumps {'was' if count == 1 else 'were'} "
        f"left out, such as {first}."
    ),
    "dumps_of_another_run": lambda first: (
        f"The Flight Recorder dumps, such as {first}, are not from this run's time, and were left out."
    ),
    "tempo_partial": lambda traces: (
        f"The data is cut short: Tempo gave only a part, or none, of {counted(traces, 'trace')}. See its "
        "max_bytes_per_trace."
    ),
    "tempo_overflow": lambda: (
        "The run has more traces than Tempo gives in one search, so some may be missing. See its "
        "max_result_limit."
    ),
    "tempo_may_hide_newer": lambda age: (
        f"This is the newest run that Tempo's search gives, and it ended {duration(age)} ago. Tempo can "
        "leave out the last 30 seconds, and spans that came late for 15 minutes."
    ),
}
