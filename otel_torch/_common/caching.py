"""A bounded cache that keeps the function's signature, which `lru_cache` hides from type checkers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])


def cached(function: _F) -> _F:
    return cast("_F", functools.lru_cache(maxsize=1024)(function))
