"""How many samples and tokens a batch has, where the shapes of its tensors leave no doubt."""

from __future__ import annotations

from math import prod
from typing import NamedTuple, TypeAlias

from otel_torch._common.caching import cached

# For each tensor in a batch: its key in a mapping if any, its shape, and whether it holds integers.
Tensors: TypeAlias = tuple[tuple[str | None, tuple[int, ...], bool], ...]

# In place of a loader's batch size: torch's own collate function stacked the samples, however many.
STACKED = -1
_TOKEN_KEYS = ("input_ids", "tokens")


class BatchSize(NamedTuple):
    samples: int | None
    tokens: int | None

    def plus(self, other: BatchSize) -> BatchSize:
        sums = (None if a is None or b is None else a + b for a, b in zip(self, other, strict=True))
        return BatchSize(*sums)


@cached
def batch_size(tensors: Tensors, expected: int | None) -> BatchSize:
    """`expected` is the batch size of the loader that it came from, if there is one."""
    return BatchSize(_samples([shape for _, shape, _ in tensors], expected), _tokens(tensors))


def _samples(shapes: list[tuple[int, ...]], expected: int | None) -> int | None:
    """A collate function may put time first, pack samples into one row, or give several rows for each."""
    first = shapes[0][0]
    if expected is not None:
        return first if expected in (first, STACKED) else None
    is_batched = any(len(shape) > 1 for shape in shapes)
    return first if is_batched and all(shape[0] == first for shape in shapes) else None


def _tokens(tensors: Tensors) -> int | None:
    """Without a name, integers beside other kinds of tensor may as well be categories."""
    for key, shape, is_integer in tensors:
        if key in _TOKEN_KEYS and is_integer:
            return prod(shape)
    first = tensors[0][1]
    is_text = len(first) == 2 and all(shape == first and is_integer for _, shape, is_integer in tensors)
    return prod(first) if is_text and first[1] > 1 else None
