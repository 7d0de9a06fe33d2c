"""Gathers what is known of how a run was set up: versions, ranks, batch, model and settings."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from otel_torch._common import names
from otel_torch._report.model import Run
from otel_torch._report.spans import RESOURCE, as_list

RANKS, BATCH_SIZE = "ranks", "batch size"
# These differ between any two runs, or have a row of their own.
_OF_ONE_RUN = (
    *("service.instance.id", "host.name", "process.pid", "k8s.pod.name", "k8s.pod.uid", "container.id"),
    *(names.RUN_ID, names.RUN_ATTEMPT, names.RANK, names.WORLD_SIZE, names.LOCAL_RANK, names.NODE_RANK),
)
_ON_SPANS = (
    *(names.OPTIMIZER_CLASS, names.MODEL_PARAMETERS, names.MODEL_TRAINABLE_PARAMETERS, names.MODEL_WRAPPER),
    *(names.MODEL_DEVICE_MESH, names.MODEL_RESHARD_AFTER_FORWARD, names.MODEL_MIXED_PRECISION),
    *(names.MODEL_ACTIVATION_CHECKPOINTING, names.MODEL_ACTIVATION_CPU_OFFLOAD),
    *(names.CPU_CORES, names.CPU_THREADS, names.LOADER_WORKERS, names.ANOMALY_MODE),
)


def setup_facts(run: Run) -> dict[str, Any]:
    """Of the last attempt, by attribute or by a plain name."""
    attempt, spans = run.attempts[-1], run.spans
    resource = json.loads((spans.table.schema.metadata or {}).get(RESOURCE, "{}"))
    facts = {
        RANKS: attempt.rank_count,
        "machines": len(set(attempt.machines.values())),
        "pipeline stages": len(set(attempt.stages.values())) or 1,
        **_batch(run),
        "sample_every": attempt.sample_every,
        **{key: value for key, value in resource.items() if key not in _OF_ONE_RUN},
    }
    for key in _ON_SPANS:
        if len(rows := spans.rows_with(key)):
            labels = spans.attribute(key, rows)
            facts[key] = labels.values[np.bincount(labels.codes).argmax()]
    return facts


def _batch(run: Run) -> dict[str, Any]:
    """Padding gives each batch another length, so the rest of the shape counts only where it is fixed."""
    shapes = run.spans.attribute(names.BATCH_SHAPE, run.rank_steps.span)
    counts = np.bincount(shapes.codes[shapes.codes >= 0])
    if not len(counts) or not (shape := as_list(shapes.values[counts.argmax()])):
        return {}
    is_fixed = len(shape) > 1 and counts.max() > 0.9 * counts.sum()
    return {BATCH_SIZE: shape[0], **({"shape of a sample": shape[1:]} if is_fixed else {})}
