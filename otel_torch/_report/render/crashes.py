"""Puts the job's state, and a crash, into words."""

from __future__ import annotations

from typing import Any

from otel_torch._common.names import Outcome
from otel_torch._report.analysis.crashes import CRASH, OUT_OF_MEMORY
from otel_torch._report.analysis.report import Report
from otel_torch._report.analysis.state import UNKNOWN
from otel_torch._report.model import OTHER, Finding
from otel_torch._report.render.causes import memory_in_crash
from otel_torch._report.render.hangs import short_epoch_clause
from otel_torch._report.render.wording import capital, listed

_LONGEST_ERROR = 300
_MOST_REASONS = 5
_NATIVE_FAULTS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")


def first_line(report: dict[str, Any]) -> str:
    """The state and the verdict, from the report's JSON."""
    return f"{state_name(report['state'])}. {report['verdict']}"


def state_name(state: str) -> str:
    return "State unknown" if state == UNKNOWN else capital(state)


def crash_message(finding: Finding, many: bool) -> tuple[str, str]:
    details = finding.details
    text = capital(crash_clause(finding, many))
    if finding.code:
        at = "last seen at" if details["cause"] == Outcome.KILLED else "at"
        text += ", {at} {file}:{line} in {function}".format(at=at, **finding.code[0])
    if error := " ".join((details["error"] or "").split()):
        text += f": {error[:_LONGEST_ERROR]}{'…' if error[_LONGEST_ERROR:] else ''}"
    return f"{text.removesuffix('.')}.", memory_in_crash(details) + _hint(finding)


def crash_clause(finding: Finding, many: bool) -> str:
    """As in "rank 1 was killed by SIGKILL in step 30, after forward"."""
    details, cause = finding.details, finding.details["cause"]
    was = "were" if len(finding.ranks) > 1 else "was"
    if not details["place_known"]:
        did = "died without a word" if len(finding.ranks) == 1 else "sent no last word, and one of them died"
    elif cause == Outcome.KILLED:
        did = f"{was} stopped by the launcher" if details["stopped"] else f"{was} killed"
        did += f" {'with' if details['stopped'] else 'by'} {details['signal']}" if details["signal"] else ""
    elif cause == Outcome.EXIT:
        code = details["exit_code"]
        did = "exited early" if code is None else f"exited{'' if code else ' early'} with code {code}"
    else:
        did = "ran out of memory" if cause == OUT_OF_MEMORY else "raised an exception"
    when = " before anything was traced" if details["untraced"] else " before its first step"
    if finding.steps:
        when = f" {'after' if details['after_step'] else 'in'} step {finding.steps[0]}"
    if details["in_evaluation"]:
        when += ", in an evaluation" + ("" if finding.phase == OTHER else f"'s {finding.phase}")
    elif finding.phase != OTHER:
        when += f", in {finding.phase}"
    elif details["after_phase"]:
        when += f", after {details['after_phase']}"
    who = listed("rank", finding.ranks) if many or finding.ranks != [0] else "the job"
    return f"{who} {did}{when}"


def restart_reasons(report: Report, restart: Finding) -> str:
    crashes = {each.details["attempt"]: each for each in report.findings if each.kind == CRASH}
    reasons = [each for each in restart.details["reasons"] if each["cause"] != Outcome.UNKNOWN]
    text = ""
    for reason in reasons[:_MOST_REASONS]:
        text += f" Attempt {reason['attempt'] + 1} "
        if crash := crashes.get(reason["attempt"]):
            text += f"ended because {crash_clause(crash, len(report.run.ranks) > 1)}."
        else:
            text += "hung." if reason["cause"] == "hang" else "had exited normally."
    return text + (f" {len(reasons) - _MOST_REASONS} more followed." if reasons[_MOST_REASONS:] else "")


def _hint(finding: Finding) -> str:
    details = finding.details
    if short := details.get("short_epoch"):
        return f" {capital(short_epoch_clause(short))}."
    if details["was_frozen"]:
        return " It was frozen there: no Python thread ran, as when native code holds the GIL."
    if behind := details.get("furthest_behind"):
        return f" Which went first is not known; furthest behind: {listed('rank', behind)}."
    if details.get("in_communication"):
        return " No rank failed in another way, so suspect the network."
    if details["signal"] in _NATIVE_FAULTS and not details["stack"]:
        return " For its stack, set PYTHONFAULTHANDLER=1 and send stderr to a file."
    if details["signal"] == "SIGKILL" and not (details["stopped"] or details.get("near_limit")):
        return " The kernel sends that when memory runs out; see dmesg or the scheduler's log."
    return " The command's own output should say why." if details["untraced"] else ""
