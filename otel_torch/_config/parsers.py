"""Parsers for the values of settings. Each takes an argument or its text, and raises for a wrong one."""

from __future__ import annotations

import logging
import operator
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

HOOK_NAMES = (
    "data",
    "forward",
    "backward",
    "optimizer",
    "graph",
    "collectives",
    "rpc",
    "setup",
    "gc",
    "compile",
    "checkpoint",
    "loader_start",
    "profiler",
    "loss",
    "loader_workers",
    "deepspeed",
    "ray",
    "generate",
    "trl",
)
SWITCH_WORDS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION_PART = r"(\d{1,9}(?:\.\d+)?)\s*(ms|[smhd])\s*"
_TARGET = re.compile(r"([\w.]+):([\w.]+)(?:=(.+))?")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class SpanTarget(NamedTuple):
    module: str
    qualname: str
    name: str


def without_credentials(url: str) -> str:
    """A URL as it may be logged: no user, password or query."""
    return re.sub(r"\?[^\s'\"]*", "", re.sub(r"[^/\s'\"]*@", "", url))


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    if not value.strip():
        raise ValueError
    return value.strip()


def endpoint(value: object) -> str:
    typed = text(value)
    parts = urlsplit(typed if "://" in typed else f"http://{typed}")
    if parts.scheme not in ("http", "https", "grpc") or not parts.hostname or " " in typed or parts.port == 0:
        raise ValueError
    return typed


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (choice := text(value).lower()) not in choices:
            raise ValueError
        return choice

    return parse


def protocol(value: object) -> str:
    return "grpc" if one_of("grpc", "http", "http/protobuf")(value) == "grpc" else "http/protobuf"


def headers(value: Any) -> dict[str, str]:
    if isinstance(value, str):
        pairs = (item.split("=", 1) for item in value.split(",") if item.strip())
        value = {name: unquote(content) for name, content in pairs}
    if not isinstance(value, Mapping):
        raise TypeError
    parsed = {text(name).lower(): text(content) for name, content in value.items()}
    for name, content in parsed.items():
        if not (_HEADER_NAME.fullmatch(name) and content.isascii() and content.isprintable()):
            raise ValueError
    return parsed


def directory(value: Any) -> Path:
    """An absolute path, because the script may change directory later."""
    return Path(text(value) if isinstance(value, str) else value).expanduser().absolute()


def size(value: object) -> int:
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value.strip())):
            raise ValueError
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        value = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    return whole(1)(value)


def whole(least: int) -> Callable[[object], int]:
    def parse(value: Any) -> int:
        if isinstance(value, bool):
            raise TypeError
        if isinstance(value, str) or (isinstance(value, float) and value.is_integer()):
            value = int(value)
        if (number := operator.index(value)) < least:
            raise ValueError
        return number

    return parse


def rate(value: Any) -> float:
    """Times a second, from 0 to 1000."""
    if isinstance(value, bool):
        raise TypeError
    if not 0 <= (number := float(value)) <= 1000:
        raise ValueError
    return number


def seconds(value: Any) -> float:
    """Seconds, from a number of them, from `inf`, or from text such as `90s`, `5m` or `1h30m`."""
    if isinstance(value, bool):
        raise TypeError
    if isinstance(value, str):
        value = value.strip()
        if re.fullmatch(f"(?:{_DURATION_PART})+", value):
            value = sum(float(count) * _SECONDS_IN[unit] for count, unit in re.findall(_DURATION_PART, value))
        else:
            value = value.removesuffix("s")
    if not (number := float(value)) > 0:
        raise ValueError
    return number


def switch(value: object) -> bool:
    if isinstance(value, bool):
        return value
    return SWITCH_WORDS[one_of(*SWITCH_WORDS)(str(value) if isinstance(value, int) else value)]


def log_level(value: object) -> int:
    if isinstance(value, str) and not value.strip().isdigit():
        value = logging.getLevelName(value.strip().upper())
    return whole(0)(value)


def having(method: str) -> Callable[[object], object]:
    def parse(value: object) -> object:
        if isinstance(value, type) or not callable(getattr(value, method, None)):
            raise TypeError
        return value

    return parse


def span_targets(value: object) -> tuple[SpanTarget, ...]:
    targets = []
    for item in _items(value):
        if not (match := _TARGET.fullmatch(item)):
            raise ValueError
        targets.append(SpanTarget(match[1], match[2], (match[3] or match[2]).strip()))
    return tuple(targets)


def hook_names(value: object) -> frozenset[str]:
    return frozenset(map(one_of(*HOOK_NAMES), _items(value)))


def _items(value: Any) -> list[str]:
    if isinstance(value, str):
        value = [item for item in value.split(",") if item.strip()]
    return [text(item) for item in value]
