"""Puts a model's description on a span of the set-up trace, and in the log."""

from __future__ import annotations

from torch import nn

from otel_torch._cluster.placement import find_placement
from otel_torch._common import names
from otel_torch._common.attributes import clean_text
from otel_torch._common.faults import logger
from otel_torch._common.names import Kind
from otel_torch._common.spans import SpanTemplate, Value
from otel_torch._common.weak import WeakKeyDict
from otel_torch._hooks.describe.running import find_settings
from otel_torch._hooks.describe.structure import outline
from otel_torch._hooks.wrappers import class_name, unwrap
from otel_torch._recording.setup import end_setup, open_setup, setup_in
from otel_torch._recording.tracer import Tracer, active

_TEMPLATE = SpanTemplate("describe", Kind.SETUP)
# Tempo cuts a value short at 2,048 bytes.
_MAX_BYTES = 2000
_MORE = "\n(the log has the rest)"

# The outlines of the models that each run has described.
_described: WeakKeyDict[Tracer, set[int]] = WeakKeyDict()


def record(model: nn.Module, only_if_new: bool = False) -> None:
    """With `only_if_new`, a model like one before is passed over, as when each block is its own FSDP root."""
    tracer = active()
    lines = outline(model)
    if tracer is None:
        _describe(model, lines)
        return
    described = _described.setdefault(tracer, set())
    if only_if_new and hash(lines) in described:
        return
    described.add(hash(lines))
    stands_alone = open_setup(tracer) is None
    setup = setup_in(tracer)
    setup.log_series()
    span = setup.add(_TEMPLATE)
    with span:
        span.attributes = _describe(model, lines)
    if stands_alone:
        end_setup(tracer)


def _describe(model: nn.Module, lines: tuple[str, ...]) -> dict[str, Value]:
    """Logs all of it, and gives what fits on a span."""
    rank, name = find_placement().rank, class_name(type(unwrap(model)))
    attributes: dict[str, Value] = {names.MODULE_CLASS: name, names.MODEL_STRUCTURE: _shortened(lines)}
    logger.info("rank %d: model: %s", rank, name)
    for line in lines:
        logger.info("rank %d:   %s", rank, line)
    for attribute, value, remark in find_settings(model):
        shown = f"{value:,}" if type(value) is int else value
        logger.info("rank %d: %s: %s%s", rank, attribute.rpartition(".")[2], shown, remark and f" ({remark})")
        attributes[attribute] = _cut(value, _MAX_BYTES) if isinstance(value, str) else value
    return attributes


def _shortened(lines: tuple[str, ...]) -> str:
    """The deepest levels go first, so that what is left still spans the whole model."""
    text = clean_text("\n".join(lines))
    if len(text.encode()) <= _MAX_BYTES:
        return text
    room = _MAX_BYTES - len(_MORE)
    indents = [len(line) - len(line.lstrip()) for line in lines]
    for deepest in sorted(set(indents) - {0}, reverse=True):
        text = clean_text("\n".join(line for line, at in zip(lines, indents, strict=True) if at <= deepest))
        if len(text.encode()) <= room:
            break
    return _cut(text, room) + _MORE


def _cut(text: str, size: int) -> str:
    return clean_text(text).encode()[:size].decode(errors="ignore")
