"""Finds faults in the way that work is shared out: among batches, and among pipeline stages."""

from __future__ import annotations

import numpy as np

from otel_torch._common.names import Phase
from otel_torch._report.analysis.causes import batch_sizes
from otel_torch._report.analysis.suspects import PeerGroup, Residual, Suspect, trace_ids
from otel_torch._report.arrays import group_ids, group_sum, median, quantile, row_quantiles
from otel_torch._report.model import COMPUTE, MS, WORK, Finding, Run
from otel_torch._report.spans import Array

# Work never comes out quite even: a pipeline's first stage embeds, and its last computes the loss.
_LEAST_SHARE, _LEAST = 0.05, 3 * MS
_LEAST_STEPS, _LEAST_SAMPLES = 5, 16
_CLOSELY = 0.7
# Backward takes two or three times as long as forward. A delay far beyond that ratio is in one phase alone.
_LOPSIDED = 8
_OUTLIER = 3
# Of a step. Healthy devices vary by less.
_LEAST_VARIATION = 0.025


def claim_uneven_batches(residual: Residual) -> None:
    """A larger batch takes longer in forward and in backward alike, and ranks draw it by turns."""
    run, part = residual.run, residual.run.rank_steps
    directions = [run.columns(WORK, name) for name in (Phase.FORWARD, Phase.BACKWARD)]
    if run.host_clock or len(run.ranks) < 2 or not all(directions):
        return
    columns = run.columns(WORK, *COMPUTE)
    compute, sizes = residual.times[:, columns], batch_sizes(run, part.span)
    forward, backward, size = (
        np.concatenate(
            [_against_peers(_deviations(residual, group, values)).ravel() for group in residual.groups]
        )
        for values in (*(residual.times[:, column] for (column,) in directions), sizes)
    )
    # Where backward holds waits that no span shows, the recorded shapes can still tell.
    if not (_go_together(forward, backward) or _go_together(size, forward)):
        return
    if _is_lopsided(abs(forward).sum(), abs(backward).sum()):
        return
    if not any(
        _take_turns(_deviations(residual, group, compute.sum(axis=1)), run.step_time)
        for group in residual.groups
    ):
        return

    peers = group_ids(part.step, part.stage)
    amounts = np.stack(
        [each - (group_sum(peers, each) / np.bincount(peers))[peers] for each in compute.T], axis=1
    )
    # An outlier in one direction alone is a fault of its own.
    beyond = [abs(amounts[:, columns.index(column)]) for (column,) in directions]
    amounts[_is_lopsided(*beyond) & (amounts.sum(axis=1) > _OUTLIER * quantile(amounts.sum(axis=1), 0.9))] = 0
    rows = np.flatnonzero(~run.steps.warm_up[part.step])
    worst = rows[np.argsort(-amounts[rows].sum(axis=1), kind="stable")]
    finding = Finding("uneven_batches", [], Phase.FORWARD, None, trace_ids(run, worst))
    finding.details["shapes_differ"] = len(np.unique(sizes[sizes > 0])) > 1 if sizes.any() else None
    residual.claim(
        Suspect(
            finding,
            rows,
            columns,
            amounts[rows],
            lasting=True,
            evens_microbatches=True,
            least_share=_least_share(run),
        )
    )


def _least_share(run: Run) -> float:
    return max(_LEAST_SHARE, _LEAST / max(run.step_time, 1))


def _is_lopsided(forward: Array, backward: Array) -> Array:
    return np.asarray(np.maximum(forward, backward) > _LOPSIDED * np.minimum(forward, backward))


def _deviations(residual: Residual, group: PeerGroup, values: Array) -> Array:
    """[step, rank]: how far each lies from the rank's usual value."""
    rows = group.rows[group.measured & residual.run.steps.exported[group.steps]]
    if len(rows) < _LEAST_STEPS:
        return np.zeros((0, len(group.ranks)))
    matrix = np.where(rows >= 0, values[rows], np.nan)
    return np.asarray(np.nan_to_num(matrix - row_quantiles(matrix.T, 0.5)))


def _against_peers(deviations: Array) -> Array:
    return deviations - deviations.mean(axis=1, keepdims=True) if deviations.shape[1] > 1 else deviations


def _go_together(first: Array, second: Array) -> bool:
    if len(first) < _LEAST_SAMPLES:
        return False
    # A few huge values must not make a correlation, nor break one.
    first, second = (np.clip(each, *np.quantile(each, [0.02, 0.98])) for each in (first, second))
    return bool(first.std() and second.std() and np.corrcoef(first, second)[0, 1] >= _CLOSELY)


def _take_turns(deviations: Array, step_time: float) -> bool:
    """Whether all ranks vary from step to step, or at least the slowest one often changes."""
    if not len(deviations):
        return False
    varies = row_quantiles(abs(np.diff(deviations, axis=0)).T, 0.5)
    if median(varies) >= max(varies.max() / 3, _LEAST_VARIATION * step_time):
        return True
    lost = _against_peers(deviations).max(axis=1)
    slowest = deviations.argmax(axis=1)[lost >= max(lost.mean() / 2, _LEAST_SHARE * step_time)]
    return (
        len(slowest) >= _LEAST_STEPS
        and (np.diff(slowest) != 0).mean() >= 0.25
        and np.bincount(slowest).max() <= 0.8 * len(slowest)
    )


def claim_slow_stage(residual: Residual) -> None:
    run, part = residual.run, residual.run.rank_steps
    groups = [group for group in residual.groups if group.typical.any()]
    if run.host_clock or len(groups) < 2 or not (columns := run.columns(WORK, *COMPUTE)):
        return
    levels = np.array(
        [[median(residual.matrix(g, column)[g.typical].ravel()) for column in columns] for g in groups]
    )
    excess, totals = levels - levels.mean(axis=0), levels.sum(axis=1)
    slowest = int(totals.argmax())
    rows = np.flatnonzero(np.isin(part.stage, [group.stage for group in groups]))
    amounts = excess[np.searchsorted([group.stage for group in groups], part.stage[rows])]
    heavy = groups[slowest]
    examples = heavy.rows[heavy.typical].max(axis=1)
    details = {
        "stage": heavy.stage,
        "work_ms": totals[slowest] / MS,
        "usual_ms": median(np.delete(totals, slowest)) / MS,
    }
    phase = run.activities[columns[excess[slowest].argmax()]].name
    traces = trace_ids(run, examples[:: max(1, len(examples) // 3)])
    finding = Finding("stage_imbalance", heavy.ranks.tolist(), phase, None, traces, [], details)
    residual.claim(Suspect(finding, rows, columns, amounts, lasting=True, least_share=_least_share(run)))
