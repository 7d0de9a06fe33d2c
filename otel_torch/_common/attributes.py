"""Turns whatever users pass as attributes into valid OTLP values, without touching a device."""

from __future__ import annotations

import numbers
import sys
import traceback
from collections.abc import Mapping
from enum import Enum
from itertools import islice
from os import PathLike, fsdecode
from typing import Any

from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._common.spans import Scalar, Value

# Room for a deep stack trace, yet a span full of such values stays under gRPC's 4 MiB.
MAX_TEXT = 16_384
MAX_NAME = 256
# The SDK's default for attributes, events and links. It serves for the items of a list too.
MAX_COUNT = 128
_MAX_DEPTH = 3


def clean_text(text: str, limit: int = MAX_TEXT) -> str:
    if len(text) > limit:
        text = f"{text[: limit - 1]}…"
    if type(text) is str and text.isascii():
        return text
    # Lone surrogates, as in a file name that is not UTF-8, cannot be encoded.
    return text.encode(errors="backslashreplace").decode()


def clean_attributes(
    given: Mapping[str, Any] | None, into: dict[str, Value] | None = None
) -> dict[str, Value]:
    """None is left out, and a nested mapping becomes dotted keys."""
    cleaned = {} if into is None else into
    if given:
        _add(cleaned, "", given, _MAX_DEPTH)
    return cleaned


def exception_name(kind: type) -> str:
    return clean_text(f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."))


def describe_exception(error: BaseException) -> dict[str, Value]:
    """As text at once, since a traceback would keep its frames' tensors alive."""
    kind = type(error)
    try:
        message = str(error)
    except Exception:
        reraise_interrupt()
        message = "<unprintable>"
    return {
        "exception.type": exception_name(kind),
        "exception.message": clean_text(message),
        "exception.stacktrace": clean_text("".join(traceback.format_exception(error))[-MAX_TEXT:]),
    }


def _add(cleaned: dict[str, Value], prefix: str, given: Mapping[Any, Any], depth: int) -> None:
    for key, value in given.items():
        name = clean_text(prefix + (key if isinstance(key, str) else str(_scalar(key))), MAX_NAME)
        if value is None or not name or (len(cleaned) >= MAX_COUNT and name not in cleaned):
            continue
        if type(value) is float or type(value) is bool:
            cleaned[name] = value
        elif isinstance(value, (str, int)):
            cleaned[name] = _scalar(value)
        elif isinstance(value, Mapping) and depth:
            _add(cleaned, f"{name}.", value, depth - 1)
        elif isinstance(value, (list, tuple, set, frozenset, range)):
            cleaned[name] = _array([_scalar(item) for item in islice(value, MAX_COUNT)])
        else:
            cleaned[name] = _scalar(value)


def _array(items: list[Any]) -> Value:
    kinds = set(map(type, items))
    if kinds == {int, float}:
        return tuple(map(float, items))
    if len(kinds) > 1:
        items = list(map(str, items))
    if items and isinstance(items[0], str):
        return tuple(clean_text(item, MAX_TEXT // len(items)) for item in items)
    return tuple(items)


def _scalar(value: Any) -> Scalar:
    try:
        return _convert(value)
    except Exception:
        reraise_interrupt()
        return _by_type(value)


def _convert(value: Any) -> Scalar:
    if isinstance(value, Enum):
        return clean_text(value.name)
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, bool):
        return value
    if isinstance(value, (int, numbers.Integral)):
        return int(value) if -(2**63) <= int(value) < 2**63 else clean_text(str(value))
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, (bytes, PathLike)):
        return clean_text(fsdecode(value))

    library = type(value).__module__.partition(".")[0]
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        # Reading a value waits for a device, and a subclass such as DTensor may communicate.
        if type(value) is torch.Tensor and value.is_cpu and value.numel() == 1:
            return _convert(value.item())
        return f"Tensor(shape={list(value.shape)}, dtype={value.dtype}, device={value.device})"
    if library == "numpy" and hasattr(value, "ndim") and not isinstance(value, type):
        return (
            f"ndarray(shape={list(value.shape)}, dtype={value.dtype})"
            if value.ndim
            else _convert(value.item())
        )
    if value is None or library in ("datetime", "decimal", "uuid") or isinstance(value, complex):
        return str(value)
    if torch and isinstance(value, (torch.dtype, torch.device)):
        return str(value)
    return _by_type(value)


def _by_type(value: object) -> str:
    """Never `repr`, which would print any device tensor that the object holds."""
    return clean_text(f"<{type(value).__qualname__}>")
