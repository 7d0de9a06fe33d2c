"""Findings about work: ranks that are slower than their peers, and steps slower than the others."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from otel_torch._analysis.causes import hints
from otel_torch._analysis.evidence import Delay, on_one_rank, standing_apart
from otel_torch._analysis.excess import Comparison, peer_groups, phases_of
from otel_torch._analysis.findings import cost_sentence, is_costly, trace_ids
from otel_torch._analysis.model import MS, Finding, Run, Step
from otel_torch._analysis.numbers import median
from otel_torch._analysis.wording import capital, duration, listed, place, when
from otel_torch._names import Phase

STRAGGLER = "straggler"

_INPUT_SHARE, _INPUT_LEAST = 0.25, 2 * MS
# A delay that came only once or twice must be beyond anything that a scheduler does.
_ONE_OFF_LEAST = 500 * MS
# Ranks whose steady delays are within this factor probably share a cause, such as a machine.
_ALIKE = 1.3


def find_slow_work(run: Run) -> Iterator[Finding]:
    groups = peer_groups(run)
    for phase in phases_of(run):
        comparisons = [Comparison(run, phase, group) for group in groups]
        starved = _input_bound(run, comparisons) if phase == Phase.DATA else None
        yield from [starved] if starved else ()
        yield from _unequal(run, comparisons)
        if not starved:
            for comparison in comparisons:
                yield from _all_at_once(run, comparison)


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


def _unequal(run: Run, comparisons: list[Comparison]) -> Iterator[Finding]:
    phase = comparisons[0].phase
    delays: list[Delay] = []
    faults: list[Delay] = []
    next_size = 0.0
    for comparison in comparisons:
        steady = comparison.steady()
        for alike in _alike(steady):
            yield _steady_finding(run, comparison, alike)
        own, too_small = comparison.delays(steady)
        faults += on_one_rank(_measured(own), len(comparison.ranks))
        delays += own
        next_size = max(next_size, too_small)
    delays.sort(key=lambda delay: -delay.size)
    faults = _without_strays(standing_apart(_measured(delays), next_size, len(run.ranks))) or faults
    if faults:
        ranks, least = {delay.rank for delay in faults}, min(delay.size for delay in faults)
        faults += [d for d in delays if d.step.warm_up and d.rank in ranks and d.size >= 0.7 * least]
    else:
        faults = _one_offs(run, _measured(delays))
    if faults and is_costly(run, _cost(run, faults)):
        yield _intermittent_finding(run, phase, faults)


def _all_at_once(run: Run, comparison: Comparison) -> Iterator[Finding]:
    delays, next_size = comparison.shared_delays()
    faults = standing_apart(delays, next_size, 1) or _one_offs(run, delays)
    if faults and is_costly(run, cost := _cost(run, faults)):
        steps = _numbers(faults)
        message = (
            f"Most ranks at once spend {duration(_usual(faults))} more {place(comparison.phase)} "
            f"{when(steps)}. {cost_sentence(run, cost)}"
        )
        yield Finding("slow_steps", [], comparison.phase, cost, message, trace_ids(faults), steps)


def _measured(delays: list[Delay]) -> list[Delay]:
    return [delay for delay in delays if not delay.step.warm_up]


def _one_offs(run: Run, delays: list[Delay]) -> list[Delay]:
    large = [delay for delay in delays if delay.size >= max(_ONE_OFF_LEAST, 2 * run.step_time)]
    return large if len({delay.step for delay in large}) <= 2 else []


def _without_strays(delays: list[Delay]) -> list[Delay]:
    """Where one rank has nearly all of them, another's single delay is noise that happened to be large."""
    counts = Counter(delay.rank for delay in delays)
    most = max(counts.values(), default=0)
    if most < 0.6 * len(delays):
        return delays
    return [delay for delay in delays if counts[delay.rank] > max(1, most // 8)]


def _alike(steady: dict[int, list[Delay]]) -> list[list[Delay]]:
    groups: list[tuple[float, list[Delay]]] = []
    for size, rank in sorted(((_usual(delays), rank) for rank, delays in steady.items()), reverse=True):
        if not groups or size * _ALIKE < groups[-1][0]:
            groups.append((size, []))
        groups[-1][1].extend(steady[rank])
    return [delays for _, delays in groups]


def _usual(delays: list[Delay]) -> float:
    measured = _measured(delays)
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
    examples = sorted(_measured(delays), key=lambda delay: abs(delay.size - size))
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
    sentences, hinted = hints(phase, _measured(delays))
    message = f"{opening} {when(steps)}. {cost_sentence(run, cost)}{sentences}"
    details: dict[str, Any] = {
        "pattern": "moving" if moving else "intermittent",
        "delay_ms": size / MS,
        "steps_by_rank": {str(rank): sorted(by_rank[rank]) for rank in ranks},
        **hinted,
    }
    is_straggler = len(run.ranks) > 1 and len(_numbers(_measured(delays))) > 2
    kind = STRAGGLER if is_straggler else "slow_steps"
    return Finding(kind, ranks, phase, cost, message, trace_ids(_measured(delays)), steps, details)
