"""Findings about work: ranks that are slower than their peers, and steps slower than the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from otel_torch._analysis.causes import hints
from otel_torch._analysis.evidence import Delay, Sifting, after_warm_up
from otel_torch._analysis.excess import Comparison, peer_groups, phases_of
from otel_torch._analysis.findings import cost_sentence, is_costly, trace_ids
from otel_torch._analysis.model import MS, Finding, Run, Step
from otel_torch._analysis.numbers import median
from otel_torch._analysis.wording import capital, duration, listed, place, when
from otel_torch._names import Phase

STRAGGLER = "straggler"
SLOW_STEPS = "slow_steps"

_INPUT_SHARE, _INPUT_LEAST = 0.25, 2 * MS
# A delay that came only once or twice must be beyond anything that a scheduler does.
_ONE_OFF_LEAST = 500 * MS
# Ranks whose steady delays are within this factor probably share a cause, such as a machine.
_ALIKE = 1.3


def find_slow_work(run: Run) -> Iterator[Finding]:
    groups = peer_groups(run)
    unequal, at_once = [], []
    for phase in phases_of(run):
        comparisons = [Comparison(run, phase, group) for group in groups]
        for comparison in comparisons:
            yield from (_steady_finding(run, comparison, alike) for alike in _alike(comparison.steady))
        unequal.append(Sifting(phase, [comparison.delays() for comparison in comparisons]))
        if phase == Phase.DATA and (starved := _input_bound(run, comparisons)):
            yield starved
        else:
            at_once += [Sifting(phase, [comparison.shared_delays()]) for comparison in comparisons]
    background = sorted((size for each in (*unequal, *at_once) for size in each.unexplained()), reverse=True)
    for siftings, describe in ((unequal, _intermittent_finding), (at_once, _shared_finding)):
        for sifting in siftings:
            faults = sifting.faults(background) or _one_offs(run, sifting.measured)
            if faults and is_costly(run, _cost(run, faults)):
                yield describe(run, sifting.phase, faults)


def _input_bound(run: Run, comparisons: list[Comparison]) -> Finding | None:
    waits = max(comparison.mean() for comparison in comparisons)
    weight = sum(step.weight for step in run.measured)
    mean_step = sum(step.duration * step.weight for step in run.measured) / max(weight, 1)
    if waits < max(_INPUT_LEAST, _INPUT_SHARE * mean_step):
        return None
    who = "every rank alike waits" if len(run.ranks) > 1 else "it waits"
    message = (
        f"The job is input-bound: {who} {duration(waits)} a step for data, {waits / mean_step:.0%} of the "
        "time. More loader workers, prefetching or faster storage would help."
    )
    examples = sorted(run.measured, key=lambda step: abs(step.duration - run.step_time))[:3]
    return Finding("input_bound", [], Phase.DATA, waits / MS, message, [s.trace_id() for s in examples])


def _shared_finding(run: Run, phase: str, delays: list[Delay]) -> Finding:
    steps, cost = _numbers(delays), _cost(run, delays)
    message = (
        f"Most ranks at once spend {duration(_usual(delays))} more {place(phase)} {when(steps)}. "
        f"{cost_sentence(run, cost)}"
    )
    return Finding(SLOW_STEPS, [], phase, cost, message, trace_ids(delays), steps)


def _one_offs(run: Run, delays: list[Delay]) -> list[Delay]:
    large = [delay for delay in delays if delay.size >= max(_ONE_OFF_LEAST, 2 * run.step_time)]
    return large if len({delay.step for delay in large}) <= 2 else []


def _alike(steady: dict[int, list[Delay]]) -> list[list[Delay]]:
    groups: list[tuple[float, list[Delay]]] = []
    for size, rank in sorted(((_usual(delays), rank) for rank, delays in steady.items()), reverse=True):
        if not groups or size * _ALIKE < groups[-1][0]:
            groups.append((size, []))
        groups[-1][1].extend(steady[rank])
    return [delays for _, delays in groups]


def _usual(delays: list[Delay]) -> float:
    measured = after_warm_up(delays)
    return median(delay.size for delay in [d for d in measured if d.step.typical] or measured)


def _cost(run: Run, delays: list[Delay]) -> float:
    """The job waits for the slowest. In warm-up, much else goes on, so no more counts than is usual."""
    lost: dict[Step, float] = defaultdict(lambda: float("-inf"))
    usual = _usual(delays)
    for size, step, _ in delays:
        lost[step] = max(lost[step], max(0, min(size, usual)) if step.warm_up else size)
    return run.per_step_ms(sum(size * step.weight for step, size in lost.items()))


def _numbers(delays: list[Delay]) -> list[int]:
    return sorted({delay.step.number for delay in delays})


def _steady_finding(run: Run, comparison: Comparison, delays: list[Delay]) -> Finding:
    ranks, phase = sorted({delay.rank for delay in delays}), comparison.phase
    size, cost = _usual(delays), _cost(run, delays)
    # Typical steps show a steady fault better than the worst do.
    examples = sorted(after_warm_up(delays), key=lambda delay: abs(delay.size - size))
    sentences, details = hints(phase, examples)
    message = (
        f"{capital(listed('rank', ranks))} {'is' if len(ranks) == 1 else 'are'} slow {place(phase)}: "
        f"{duration(comparison.usual + size)} a step against {duration(comparison.usual)} on the others. "
        f"{cost_sentence(run, cost)}{sentences}"
    )
    steps = _numbers([delay for delay in delays if delay.size > size / 2])
    details = {"pattern": "steady", "delay_ms": size / MS, **details}
    return Finding(STRAGGLER, ranks, phase, cost, message, trace_ids(examples), steps, details)


def _intermittent_finding(run: Run, phase: str, delays: list[Delay]) -> Finding:
    ranks, steps = sorted({delay.rank for delay in delays}), _numbers(delays)
    size, cost = _usual(delays), _cost(run, delays)
    by_rank: dict[int, set[int]] = defaultdict(set)
    for delay in delays:
        by_rank[delay.rank].add(delay.step.number)
    # Ranks that are late in the same steps share one delay; it does not move among them.
    moving = min(map(len, by_rank.values())) < 0.75 * len(steps)
    if moving:
        opening = f"A delay of {duration(size)} {place(phase)} moves among {listed('rank', ranks)},"
    else:
        who = capital(listed("rank", ranks)) if len(run.ranks) > 1 else "The job"
        opening = f"{who} {'loses' if len(ranks) == 1 else 'lose'} {duration(size)} {place(phase)}"
    sentences, hinted = hints(phase, after_warm_up(delays))
    message = f"{opening} {when(steps)}. {cost_sentence(run, cost)}{sentences}"
    details: dict[str, Any] = {
        "pattern": "moving" if moving else "intermittent",
        "delay_ms": size / MS,
        "steps_by_rank": {str(rank): sorted(by_rank[rank]) for rank in ranks},
        **hinted,
    }
    is_straggler = len(run.ranks) > 1 and len(_numbers(after_warm_up(delays))) > 2
    kind = STRAGGLER if is_straggler else SLOW_STEPS
    return Finding(kind, ranks, phase, cost, message, trace_ids(after_warm_up(delays)), steps, details)
