"""Puts each finding into words."""

from __future__ import annotations

from collections.abc import Callable

from otel_torch._common.names import Cause
from otel_torch._report.analysis.report import Report
from otel_torch._report.model import EVALUATION, MS, OTHER, PHASES, SETUP, STALL, Finding
from otel_torch._report.render import causes
from otel_torch._report.render.causes import in_code
from otel_torch._report.render.crashes import crash_message, restart_reasons
from otel_torch._report.render.hangs import call_name, hang_message, whereabouts
from otel_torch._report.render.wording import (
    capital,
    counted,
    listed,
    milliseconds,
    place,
    places,
    subject,
    when,
)

_PAUSE_NOUNS = {
    Cause.GC: "garbage collection",
    Cause.COMPILE: "compilation",
    Cause.CHECKPOINT: "a checkpoint",
    Cause.LOADER_START: "a loader starting its workers",
    SETUP: "set-up",
}
# Below this part of its cost, mending a fault alone would disappoint.
_MOSTLY_ALONE = 0.85


def message(report: Report, finding: Finding) -> str:
    opening, closing = _BY_KIND[finding.kind](finding, len(report.run.ranks) > 1)
    if finding.kind == "restart":
        closing += restart_reasons(report, finding)
    if finding.details.get("earlier_attempt"):
        closing += " That was in an earlier attempt."
    return f"{opening}{_cost(report, finding)}{closing}"


def _cost(report: Report, finding: Finding) -> str:
    if (cost := finding.cost_ms_per_step) is None or not len(report.run.steps):
        return ""
    share = min(1, cost * MS * report.run.steps_run / max(report.duration, 1))
    text = f" It costs {milliseconds(cost)} a step, {share:.0%} of the run."
    if (alone := finding.details.get("saved_alone_ms", cost)) < _MOSTLY_ALONE * cost:
        saving = milliseconds(alone) if alone > cost / 20 else "next to nothing"
        text += f" It overlaps another fault, so mending it alone would save {saving}."
    return text


def _phases(finding: Finding) -> str:
    order = {phase: index for index, phase in enumerate(PHASES)}
    return places(sorted(finding.details["phases"], key=lambda phase: order.get(phase, len(order))))


def _delay(finding: Finding, many: bool) -> tuple[str, str]:
    details, where = finding.details, _phases(finding)
    size, timing = milliseconds(details["delay_ms"]), when(finding.steps) + in_code(finding)
    if details["pattern"] == "steady":
        slow, usual = (milliseconds(details["usual_ms"] + more) for more in (details["delay_ms"], 0))
        where += f"{in_code(finding)}. That takes" if finding.code else ":"
        who = subject(finding.ranks, "is", "are")
        opening = f"{who} slow {where} {slow} a step against {usual} on the others."
    elif details["pattern"] == "shared":
        opening = f"{'Most ranks at once spend' if many else 'The job spends'} {size} more {where} {timing}."
    elif details["pattern"] == "moving":
        opening = f"A delay of {size} {where} moves among {listed('rank', finding.ranks)}, {timing}."
    else:
        opening = (
            f"{subject(finding.ranks, 'loses', 'lose') if many else 'The job loses'} {size} {where} {timing}."
        )
    hints = {
        "inside": " Most of it is inside {}.",
        "batch_ratio": " The slow batches are {:.1f} times as large as the others'.",
        "machine": " The machine is {}.",
    }
    return opening, "".join(text.format(details[key]) for key, text in hints.items() if key in details)


def _slowdown(finding: Finding, many: bool) -> tuple[str, str]:
    details = finding.details
    how = "have grown steadily slower since" if details["shape"] == "gradual" else "suddenly became slower at"
    who = f" on {listed('rank', finding.ranks)}" if finding.ranks else " on all ranks" if many else ""
    return (
        f"Steps {how} step {details['since_step']}, from {milliseconds(details['before_ms'])} to "
        f"{milliseconds(details['after_ms'])}. The growth is {_phases(finding)}{who}{in_code(finding)}."
    ), ""


def _input_bound(finding: Finding, many: bool) -> tuple[str, str]:
    who, time = "every rank alike waits" if many else "it waits", milliseconds(finding.details["time_ms"])
    return (
        f"The job is input-bound: {who} {time} a step for data, {finding.details['share']:.0%} of the time"
        f"{in_code(finding)}.",
        f" {causes.advice(finding)}",
    )


def _hotspot(finding: Finding, many: bool) -> tuple[str, str]:
    details, who = finding.details, "Every rank" if many else "The job"
    if "discarded_fetches" in details:
        return (
            f"{who} spent {milliseconds(details['total_ms'])} fetching {details['discarded_fetches']:,} "
            "batches that it did not train on, before its first step.",
            " If it resumes by skipping batches, restoring the loader's state would help.",
        )
    between = ", between steps" if details.get("between_steps") else ""
    where = place(finding.phase) + in_code(finding)
    if finding.code and finding.phase == OTHER:
        where = in_code(finding).removeprefix(", ")
    opening = (
        f"{who} spends {milliseconds(details['time_ms'])} a step {where}{between}, which is "
        f"{details['share']:.0%} of the time and no part of training."
    )
    unnamed = finding.phase == OTHER and not finding.code
    return (
        opening,
        " To see what it is, put suspects such as logging in a span, or name them with --span." * unnamed,
    )


def _uneven_batches(finding: Finding, many: bool) -> tuple[str, str]:
    advice = " Packing sequences, or grouping them by length, would help."
    if (differ := finding.details["shapes_differ"]) is False:
        advice = " The batches have one shape, so suspect the lengths packed in them, or a shared machine."
    if differ:
        return "Batches differ in size between ranks, and each step waits for the largest.", advice
    return "Ranks take turns at being slow in forward and backward together, as with uneven batches.", advice


def _stage_imbalance(finding: Finding, many: bool) -> tuple[str, str]:
    details = finding.details
    return (
        f"Pipeline stage {details['stage']} ({listed('rank', finding.ranks)}) computes for "
        f"{milliseconds(details['work_ms'])} a step against {milliseconds(details['usual_ms'])} in the other "
        f"stages, with most of the difference {place(finding.phase)}."
    ), ""


def _pause(finding: Finding, many: bool) -> tuple[str, str]:
    details, cause = finding.details, finding.details["cause"]
    noun, longest = _PAUSE_NOUNS.get(cause, cause), milliseconds(details["longest_ms"])
    if "still_in" in details:
        return (
            f"{subject(finding.ranks, 'was', 'were')} still at work outside any step "
            f"({details['still_in']}), as in a long evaluation, when "
            f"{listed('rank', details['waiting_ranks'])} had waited {longest} "
            f"in {call_name(details['waiting_in'])}."
        ), ""
    if "stack" in details:
        did = (
            "waited in a collective"
            if not finding.ranks
            else "stalled"
            if cause == STALL
            else f"stalled on {noun}"
        )
        who = capital(listed("rank", finding.ranks or details["waiting_ranks"]))
        timing = f", {when(finding.steps)}" if finding.steps else ""
        return f"{who} {did} for {longest} {whereabouts(details)}{timing}, and then went on.", ""
    noun += f" ({details['detail']})" if details["detail"] else ""
    if details["waited_for"]:
        opening = f"The other ranks wait for {noun} on {listed('rank', finding.ranks)}"
    else:
        opening = f"{'Every rank' if many else 'The job'} pauses for {noun}"
    timing = when(finding.steps).replace("in ", "after ", 1) if cause == EVALUATION else when(finding.steps)
    advice = " That includes the wait for their first batch; persistent_workers=True keeps them running."
    return f"{opening}, for up to {longest}, {timing}{in_code(finding)}.", advice * (
        cause == Cause.LOADER_START
    )


def _restart(finding: Finding, many: bool) -> tuple[str, str]:
    count, repeated = finding.details["restarts"], finding.details["repeated_steps"]
    again = f", and ran {counted(repeated, 'step')} again" if repeated else ""
    times, idle = "once" if count == 1 else f"{count} times", milliseconds(finding.details["idle_ms"])
    return f"The job restarted {times}: it did not train for {idle}{again}.", ""


# Each gives the words before the cost and after it. Its second argument is whether the job has several ranks.
_BY_KIND: dict[str, Callable[[Finding, bool], tuple[str, str]]] = {
    "crash": crash_message,
    "hang": hang_message,
    "straggler": _delay,
    "slow_steps": _delay,
    "slowdown": _slowdown,
    "input_bound": _input_bound,
    "hotspot": _hotspot,
    "uneven_batches": _uneven_batches,
    "stage_imbalance": _stage_imbalance,
    "pause": _pause,
    "restart": _restart,
    "memory_growth": causes.memory_growth,
    "not_finite": causes.not_finite,
    "hardware": causes.hardware,
    "setting": causes.setting,
}
FINDING_KINDS = _BY_KIND.keys()
