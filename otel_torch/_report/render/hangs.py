"""Puts a hang into words, and lays out its waits and stacks so that a large job's fit on a screen."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from otel_torch._common.names import Outcome
from otel_torch._common.user_code import is_library
from otel_torch._report.analysis import divergence
from otel_torch._report.model import OTHER, Finding
from otel_torch._report.render.wording import capital, counted, listed, milliseconds, place, subject

Json = dict[str, Any]

_MOST_WAITS = 5
_MOST_STACKS = 3
# A frame's file, with its line of source if it has one. The carets below that are left out.
_FRAME = re.compile(r'^ *File "(.*)", line .*(?:\n {4}.*)?', re.MULTILINE)
_DEEDS = {
    divergence.EXTRA: "made an extra collective",
    divergence.SKIPPED: "skipped a collective",
    divergence.SKIPPED_BATCH: "skipped a batch, and so its collectives,",
    divergence.BRANCH: "took another branch",
}
# By how the ranks diverged, or else by how they hang.
_ADVICE = {
    divergence.OUT_OF_DATA: "Give every rank as many batches, or run the loop under DDP's join().",
    divergence.LEFT_LOOP: "Have the ranks agree on when to stop, as by an all_reduce of the decision.",
    divergence.SKIPPED_BATCH: "Have the ranks agree on which batches to skip.",
    divergence.EXTRA: "Make the call on every rank, or on none.",
    divergence.SKIPPED: "Make the call on every rank, or on none.",
    divergence.BRANCH: "Make the same calls in the same order on every rank.",
    divergence.SIZES: "Pad the tensor to one size on every rank.",
    divergence.CYCLE: "Have one side send first, or use batch_isend_irecv.",
    "device": "Look for Xid errors in that machine's dmesg.",
    "all_entered": "Check the network, with NCCL_DEBUG=INFO.",
    "absent": "Read the log of that rank's machine.",
}
_FATES = {
    Outcome.RUNNING: "its process is alive, and has reported no stall",
    Outcome.FINISHED: "its process has exited",
    Outcome.EXIT: "its process has exited",
    Outcome.EXCEPTION: "its process died of an exception",
    Outcome.KILLED: "its process is dead",
    Outcome.UNKNOWN: "its process is gone",
}


def hang_message(finding: Finding, many: bool) -> tuple[str, str]:
    details = finding.details
    opening, closing = (_diverged if "divergence" in details else _BY_HOW[details["how"]])(finding)
    if details["stalled_ms"] is not None:
        opening += f"; no progress for {milliseconds(details['stalled_ms'])} when last heard from"
    if details["timed_out"]:
        closing += f" The wait timed out on {listed('rank', details['timed_out'])}."
    advice = hang_advice(details) if "divergence" in details else None
    return f"{opening}.", f"{closing} {advice}" if advice else closing


def hang_advice(details: Json) -> str | None:
    if details.get("in_evaluation"):
        return "Evaluate on every rank, or through model.module, which makes no collective."
    return _ADVICE.get(details.get("divergence") or details["how"])


def call_name(call: Json | None) -> str:
    if call is None:
        return "a collective"
    if "peer" in call:
        name = f"{call['op']} {'to' if call['op'] == 'send' else 'from'} rank {call['peer']}"
    else:
        name = (call["op"] or "a collective") + ("" if call["sequence"] is None else f" #{call['sequence']}")
    group = f" {'in' if 'peer' in call else 'of'} group {call['group']}" if call["group"] else ""
    return name + group + (f" ({call['description']})" if "description" in call else "")


def short_epoch_clause(short: Json) -> str:
    """As in "rank 1 ran out of data: its loader ended after 20 batches, while rank 0 went on to batch 21"."""
    its = "its" if len(short["ranks"]) == 1 else "their"
    did = (
        f"ran out of data: {its} loader ended" if short["is_exhausted"] else f"left {its} loop over the data"
    )
    theirs = f"{short['other_batches']:,}"
    went_on = f"had {theirs} in an epoch" if short["in_earlier_epoch"] else f"went on to batch {theirs}"
    batches = f"{short['batches']:,} {'batch' if short['batches'] == 1 else 'batches'}"
    return (
        f"{listed('rank', short['ranks'])} {did} after {batches}, while rank {short['other_rank']} {went_on}"
    )


def whereabouts(details: Json) -> str:
    return place(details["stalled_in"]) + _at(details["frame"])


def wait_lines(details: Json) -> Iterator[str]:
    waits = details.get("waits", [])
    for wait in waits[:_MOST_WAITS] if len(waits) > 1 else ():
        whom = listed("rank", wait["for_ranks"])
        yield f"{subject(wait['ranks'], 'waits', 'wait')} for {whom} in {call_name(wait['call'])}"
    if rest := sum(len(wait["ranks"]) for wait in waits[_MOST_WAITS:]):
        yield f"{capital(counted(rest, 'more rank'))} behind those; see --json"


def evidence(details: Json, stack_lines: int) -> Iterator[str]:
    """Lines for under a finding: who waits for whom, and the end of each distinct stack."""
    yield from wait_lines(details)
    if "stacks" not in details:
        yield from (f"| {line}" for line in details.get("stack", "").splitlines()[-stack_lines:])
        return
    for group in details["stacks"][:_MOST_STACKS]:
        yield f"{capital(listed('rank', group['ranks']))}:"
        yield from (f"| {line}" for line in _shortened(group["stack"], stack_lines))
    if others := details["stacks"][_MOST_STACKS:]:
        ranks = listed("rank", (rank for group in others for rank in group["ranks"]))
        yield f"{capital(counted(len(others), 'more stack'))}, of {ranks}; see --json"


def _shortened(stack: str, most_lines: int) -> list[str]:
    """Whole frames. Those of libraries go first, but never the innermost."""
    frames = [(match[1], match[0].splitlines()) for match in _FRAME.finditer(stack)]
    while len(frames) > 1 and sum(len(lines) for _, lines in frames) > most_lines:
        del frames[next((index for index, (file, _) in enumerate(frames[:-1]) if is_library(file)), 0)]
    return [line for _, lines in frames for line in lines]


def _at(frame: Json | None) -> str:
    return ", at {file}:{line} in {function}".format(**frame) if frame else ""


def _where(finding: Finding) -> str:
    """With a space or a comma before it. A dump knows no phases."""
    details = finding.details
    step = f",{step}" if (step := _step(finding)) else ""
    return (_at(details["frame"]) if _from_dumps(finding) else f" {whereabouts(details)}") + step


def _step(finding: Finding) -> str:
    if finding.steps:
        return f" in step {finding.steps[0]}"
    return "" if (step := finding.details["after_step"]) is None else f" after step {step}"


def _from_dumps(finding: Finding) -> bool:
    return finding.details["source"] == "flight_recorder" and not finding.steps


def _it(finding: Finding, singular: str, plural: str) -> str:
    return singular if len(finding.ranks) == 1 else plural


def _waiters(finding: Finding) -> str:
    details, whom = finding.details, _it(finding, "it", "them")
    if not (waiting := details["waiting_ranks"]):
        return ""
    call = call_name(details["waiting_in"])
    direct = [
        rank for wait in details["waits"] if wait["call"] == details["waiting_in"] for rank in wait["ranks"]
    ]
    if not direct or set(waiting) <= set(direct):
        return f" {subject(waiting, 'waits', 'wait')} for {whom} in {call}."
    rest = counted(len(set(waiting) - set(direct)), "more rank")
    return f" {subject(direct, 'waits', 'wait')} for {whom} in {call}, and {rest} elsewhere."


def _stuck(finding: Finding) -> tuple[str, str]:
    opening = f"{subject(finding.ranks, 'is', 'are')} stuck"
    if not _from_dumps(finding):
        return opening + _where(finding), _waiters(finding)
    last = f". {_it(finding, 'Its', 'Their')} last call was{_where(finding)[1:]}" if finding.code else ""
    return (
        f"{opening} on the host, and never launched what {_it(finding, 'its', 'their')} peers wait for{last}",
        _waiters(finding),
    )


def _frozen(finding: Finding) -> tuple[str, str]:
    return (
        f"{subject(finding.ranks, 'is', 'are')} frozen{_where(finding)}: the process was alive, but no "
        "Python thread ran, as when native code holds the GIL or the process is stopped"
    ), _waiters(finding)


def _device(finding: Finding) -> tuple[str, str]:
    return (
        f"{subject(finding.ranks, 'does', 'do')} not get through {call_name(finding.details['own_call'])}"
        f"{_where(finding)}, while other ranks have gone further, so suspect "
        f"{_it(finding, 'its GPU', 'their GPUs')}"
    ), _waiters(finding)


def _all_entered(finding: Finding) -> tuple[str, str]:
    details, ranks = finding.details, finding.ranks
    entered = f"{capital(listed('rank', ranks))} all" if ranks else "Every rank"
    call = call_name(details["own_call" if ranks else "waiting_in"])
    opening = f"{entered} entered {call} and it does not complete, so suspect the network or a device"
    if where := _where(finding):
        opening += f". They wait{where}"
    return opening, _waiters(finding) if ranks else ""


def _absent(finding: Finding) -> tuple[str, str]:
    details, ranks = finding.details, capital(listed("rank", finding.ranks))
    if details["source"] == "flight_recorder" and not details["outcome"]:
        return (
            f"{ranks} left no readable Flight Recorder dump, as when a process is dead or frozen",
            _waiters(finding),
        )
    opening = f"{ranks} never arrived at {call_name(details['waiting_in'])}"
    if fate := _FATES.get(details["outcome"]):
        opening += f": {fate}"
    elif details["last_span"]:
        opening += " and reported no stall: it is frozen, exited or was killed"
    else:
        opening += ", and sent no spans at all"
    if (last := details["last_span"]) and last["step"] is not None:
        opening += f". Its last span was {last['name']} of step {last['step']}"
    return f"{opening}. {subject(details['waiting_ranks'], 'waits', 'wait')}{_where(finding)}", ""


def _diverged(finding: Finding) -> tuple[str, str]:
    details, ranks = finding.details, capital(listed("rank", finding.ranks))
    kind, (own, other) = details["divergence"], details["sides"]
    step, names_both = _step(finding), not set(other["ranks"]).isdisjoint(finding.ranks)
    if "short_epoch" in details:
        opening = capital(short_epoch_clause(details["short_epoch"]))
    elif kind == divergence.CYCLE:
        opening = f"{ranks} wait for one another{step}"
    elif kind == divergence.SIZES:
        what = "tensors of different sizes" if names_both else "a tensor of another size"
        opening = f"{ranks} passed {what}{step}, {own['size']:,} bytes against {other['size']:,}"
    elif details.get("in_evaluation"):
        after = step.replace(" in ", " after ")
        opening = f"{ranks} made an extra collective, in an evaluation{after} that the others did not run"
    elif names_both:
        opening = f"{ranks} took different branches{step}"
    else:
        opening = f"{ranks} {_DEEDS[kind]}{step}"
    if details.get("earlier"):
        opening += ", and later calls paired up wrongly"
    sides = [_side(side, _from_dumps(finding)) for side in (own, other)]
    if details["how"] == "absent":
        sides[0] = subject(finding.ranks, "has exited", "have exited")
    return f"{opening}. {'. '.join(sides)}", ""


def _side(side: Json, from_dumps: bool) -> str:
    call = f" in {call_name(side['call'])}" if side["call"] else ""
    phase = (
        ""
        if from_dumps or (call and side["phase"] == OTHER)
        else f"{',' * bool(call)} {place(side['phase'])}"
    )
    # An evaluation that never ends looks like the start of the next step.
    step = "" if side["step"] is None or side["evaluating"] else f", in step {side['step']}"
    return f"{subject(side['ranks'], 'is', 'are')}{call}{phase}{_at(side['frame'])}{step}"


_BY_HOW: dict[str, Callable[[Finding], tuple[str, str]]] = {
    "stuck": _stuck,
    "frozen": _frozen,
    "device": _device,
    "all_entered": _all_entered,
    "absent": _absent,
}
