"""Finds the lines of code behind a delay, by comparing the stack samples of slow steps and healthy ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from otel_torch._common import names, stack_tree
from otel_torch._common.names import Phase
from otel_torch._common.stack_tree import (
    BETWEEN_STEPS,
    JUST_BEFORE,
    LOADER_WORKERS,
    OTHER_THREADS,
    Frame,
    Stack,
)
from otel_torch._common.user_code import is_library
from otel_torch._report.analysis.contrasts import Contrast
from otel_torch._report.model import PHASES, Finding, Run
from otel_torch._report.spans import Array

_MOST_STEPS = 4000
_MOST_ENTRIES = 5
# To be named, a function must explain this share of the delay, and by this many standard errors.
_LEAST_SHARE, _STANDARD_ERRORS = 0.15, 1.5
# Another thread is to blame if it holds the GIL for this much more of a slow step than of a healthy one.
_RIVALS_SHARE = 0.3


@dataclass
class Profile:
    """The mean milliseconds a step at the tip of each stack. A stack begins with its phase."""

    times: dict[Stack, float] = field(default_factory=dict)
    sample_ms: float = 0  # what one sample adds to a mean


class Comparison(NamedTuple):
    finding: Finding
    slow: Profile
    healthy: Profile


def profile_of(run: Run, rows: Array) -> Profile:
    """Of rows of `Run.rank_steps`. Of very many, a fixed random sample is read."""
    if len(rows) > _MOST_STEPS:
        rows = np.random.default_rng(0).choice(rows, _MOST_STEPS, replace=False)
    codes, texts = run.spans.attribute(names.STACKS, run.rank_steps.span[rows])
    times, least = defaultdict[Stack, float](float), float("inf")
    for code, count in zip(*np.unique(codes[codes >= 0], return_counts=True), strict=True):
        for stack, ms in stack_tree.from_text(str(texts[code])):
            times[stack] += ms * int(count) / len(rows)
            least = min(least, ms)
    return Profile(dict(times), least / len(rows) if times else 0)


def add_code(run: Run, contrast: Contrast) -> Comparison:
    """Fill in the finding's `code`. On the host's clock, any line may be waiting for the device."""
    finding, delay_ms = contrast.finding, contrast.delay_ms
    slow, healthy = profile_of(run, contrast.slow), profile_of(run, contrast.healthy)
    places = [finding.details.get("phases", [finding.phase])]
    if healthy.times and _rivals_share(slow) - _rivals_share(healthy) >= _RIVALS_SHARE:
        places = [[OTHER_THREADS]]  # training's own lines only wait for the GIL
        finding.details["other_thread"] = True
    elif finding.phase == Phase.DATA:
        places.insert(0, [LOADER_WORKERS])  # the training process only waits for them
    elif finding.phase not in PHASES and finding.details.get("pattern", "steady") == "steady":
        places.append([BETWEEN_STEPS])  # after a marked step, so they came with the next one
    for roots in places:
        if not (finding.code or run.host_clock):
            finding.code, is_exact = _blame(slow, healthy, roots, delay_ms)
            if finding.code and not is_exact:
                finding.details["just_before"] = True
    return Comparison(finding, slow, healthy)


def _rivals_share(profile: Profile) -> float:
    """Of the training thread's time, how much another thread held the GIL."""
    by_root = defaultdict[str, float](float)
    for stack, ms in profile.times.items():
        by_root[stack[0].function] += ms
    rivals = by_root.pop(OTHER_THREADS, 0)
    return rivals / max(sum(by_root.values()) - by_root[LOADER_WORKERS], rivals, 1e-9)


def _blame(
    slow: Profile, healthy: Profile, phases: Iterable[str], delay_ms: float
) -> tuple[list[dict[str, Any]], bool]:
    """The lines that explain a delay, and whether they are exact. If not, the time went just before them."""
    roots = {Frame(phase) for phase in phases}
    for is_exact in (True, False):
        ours, theirs = (_working(profile, roots, is_exact) for profile in (slow, healthy))
        excess = {stack: ours.get(stack, 0) - theirs.get(stack, 0) for stack in (*ours, *theirs)}
        # By function first, since one loop's samples spread over its lines.
        by_function = defaultdict(list)
        for stack in excess:
            by_function[_own_frame(stack)._replace(line=0)].append(stack)
        guilty = []
        for stacks in by_function.values():
            more, less = (sum(times.get(stack, 0) for stack in stacks) for times in (ours, theirs))
            error = (more * slow.sample_ms + less * healthy.sample_ms) ** 0.5
            if more - less > max(_LEAST_SHARE * delay_ms, _STANDARD_ERRORS * error):
                guilty.append((more - less, _worst(stacks, excess)))
        if guilty:
            return _entries([stack for _, stack in sorted(guilty, reverse=True)]), is_exact
    return [], True


def _working(profile: Profile, roots: set[Frame], is_exact: bool) -> dict[Stack, float]:
    """Without the phase, and without the samples that only waited."""
    times = defaultdict[Stack, float](float)
    for (root, *frames), ms in profile.times.items():
        if not is_exact and frames[-1:] == [JUST_BEFORE]:
            frames.pop()
        if root in roots and frames and all(frame.file for frame in frames):
            times[tuple(frames)] += ms
    return times


def _own_frame(stack: Stack) -> Frame:
    return next((frame for frame in reversed(stack) if not is_library(frame.file)), stack[-1])


def _worst(stacks: list[Stack], excess: dict[Stack, float]) -> Stack:
    by_line = defaultdict[Frame, float](float)
    for stack in stacks:
        by_line[_own_frame(stack)] += excess[stack]
    return max(stacks, key=lambda stack: (by_line[_own_frame(stack)], excess[stack]))


def _entries(stacks: list[Stack]) -> list[dict[str, Any]]:
    """Each guilty line, and then the rest of the likeliest one's stack."""
    frames = list(dict.fromkeys([*map(_own_frame, stacks), *reversed(stacks[0])]))
    return [{"file": f.file, "line": f.line, "function": f.function} for f in frames[:_MOST_ENTRIES]]


class Grown(NamedTuple):
    frame: Frame  # the line of the function that gained most
    before_ms: float  # of the whole function, in a step
    after_ms: float


def grown_functions(before: Profile, after: Profile, least_ms: float) -> list[Grown]:
    """Between two runs. Folders and line numbers may differ, so functions are matched by name."""
    times = defaultdict[tuple[str, str], list[float]](lambda: [0.0, 0.0])
    gains, latest = defaultdict[Frame, float](float), {}
    for side, profile in enumerate((before, after)):
        for stack, ms in _working(profile, {stack[0] for stack in profile.times}, is_exact=False).items():
            frame = _own_frame(stack)
            line = frame._replace(file=PurePath(frame.file).name)
            times[line.file, line.function][side] += ms
            gains[line] += ms if side else -ms
            latest[line] = frame
    grown = []
    for name, (less, more) in times.items():
        error = (more * after.sample_ms + less * before.sample_ms) ** 0.5
        # Every function is tried, so more is asked of each than of a known delay's.
        if more - less > max(least_ms, 2 * _STANDARD_ERRORS * error):
            lines = (line for line in gains if (line.file, line.function) == name)
            grown.append(Grown(latest[max(lines, key=gains.__getitem__)], less, more))
    return sorted(grown, key=lambda each: each.before_ms - each.after_ms)[:_MOST_ENTRIES]
