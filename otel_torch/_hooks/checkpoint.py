"""Pauses for checkpoints: `torch.save`, `torch.load` and `torch.distributed.checkpoint`.

`torch.save` and `torch.load` themselves are left alone: people import them by name and pickle references to
them, as a dataset's loader. Each does its work while a file is open, so the span goes round that.
"""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

from torch import serialization

from otel_torch._common import compiling
from otel_torch._common.caching import cached
from otel_torch._common.compiling import transparent
from otel_torch._common.names import Cause
from otel_torch._common.spans import SpanTemplate
from otel_torch._config.parsers import without_credentials
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.calls import Function, guarded, spanning, wrap_inside
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.pauses import holds_up_training, pause, pause_template
from otel_torch._recording.context import current_span
from otel_torch._recording.loop import this_thread
from otel_torch._recording.spans import Block

_TEMPLATES = {name: pause_template(f"torch.{name}", Cause.CHECKPOINT) for name in ("save", "load")}
# These call `torch.save` for each tensor that is pickled, and for each in a distributed checkpoint.
_SERIALISERS = ("torch.storage", "torch.distributed.")


def install(patches: Patches, settings: HookSettings) -> None:
    def wrap_opening(open_file: Function) -> Function:
        def wrapper(file: Any, *args: Any, **kwargs: Any) -> Any:
            if compiling.is_dynamo_compiling():
                return open_file(file, *args, **kwargs)
            span = guarded(_of_file, sys._getframe(1), file) if patches.active else None
            if span is None:
                return open_file(file, *args, **kwargs)
            return _opened_in(span, open_file, file, *args, **kwargs)

        return wrapper

    def wrap_distributed(module: Any, *names: str) -> None:
        for name in names:
            template = pause_template(f"dcp.{name}", Cause.CHECKPOINT)
            span_for = lambda _, kwargs, template=template: _of_distributed(template, kwargs)  # noqa: E731
            wrap_inside(patches, getattr(module, name), spanning(patches, span_for))

    patches.wrap(serialization, "_open_zipfile_writer", wrap_opening)
    patches.wrap(serialization, "_open_file_like", wrap_opening)
    package = "torch.distributed.checkpoint"
    patches.when_imported(f"{package}.state_dict_saver", lambda m: wrap_distributed(m, "save", "async_save"))
    patches.when_imported(f"{package}.state_dict_loader", lambda m: wrap_distributed(m, "load"))


@contextmanager
@transparent
def _opened_in(
    span: AbstractContextManager[Any], open_file: Function, *args: Any, **kwargs: Any
) -> Iterator[Any]:
    with span, open_file(*args, **kwargs) as opened:
        yield opened


def _of_file(opener: FrameType, file: object) -> Block | None:
    template = _TEMPLATES.get(opener.f_code.co_name)
    if template is None or opener.f_globals is not vars(serialization):
        return None
    if opener.f_back and opener.f_back.f_globals.get("__name__", "").startswith(_SERIALISERS):
        return None
    return _checkpoint(template, getattr(file, "name", None) if isinstance(file, io.IOBase) else file)


def _of_distributed(template: SpanTemplate, kwargs: dict[str, Any]) -> Block | None:
    storage = kwargs.get("storage_writer") or kwargs.get("storage_reader")
    return _checkpoint(template, kwargs.get("checkpoint_id") or getattr(storage, "path", None))


def checkpoint_pause(name: str, path: object) -> Block | None:
    """For a framework's own method. One that calls another of the same name is still one pause."""
    template, current = _framework_template(name), current_span()
    is_inside_itself = isinstance(current, Block) and current.template is template
    return None if is_inside_itself else _checkpoint(template, path)


@cached
def _framework_template(name: str) -> SpanTemplate:
    return pause_template(name, Cause.CHECKPOINT)


def _checkpoint(template: SpanTemplate, path: object) -> Block | None:
    # What a dataset loads is data, and what a model offloads is part of its forward or backward.
    if this_thread.loop.nested or not holds_up_training():
        return None
    where = os.fsdecode(path) if isinstance(path, (str, os.PathLike)) else ""
    return pause(template, without_credentials(where) if "://" in where else where)
