"""Chooses between the compiled modules and their Python sources. The package imports this before all else."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

VARIABLE = "OTEL_TORCH_COMPILED"
_PACKAGE = Path(__file__).parent
_SUFFIX = EXTENSION_SUFFIXES[0]


def _why_unused() -> str | None:
    if not (_PACKAGE / f"_finished{_SUFFIX}").exists():
        return "the package was installed without a C compiler or Python's headers"
    if os.environ.get(VARIABLE, "").strip().lower() in ("0", "false", "no", "off"):
        return f"{VARIABLE} is off"
    if (_PACKAGE.parent / "hatch_build.py").exists() and _is_out_of_date():
        return "this checkout has changed since it was installed"
    return None


def _is_out_of_date() -> bool:
    declared = {path.with_suffix(_SUFFIX) for path in _PACKAGE.rglob("*.pxd")}
    if declared != set(_PACKAGE.rglob(f"*{_SUFFIX}")):
        return True
    sources = [source for path in _PACKAGE.rglob("*.pxd") for source in (path, path.with_suffix(".py"))]
    return max(path.stat().st_mtime for path in sources) > min(path.stat().st_mtime for path in declared)


class _SourceFinder:
    """Python would prefer a library to the source beside it, and the two kinds cannot be mixed."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, *parts = name.split(".")
        if package == __package__ and _PACKAGE.joinpath(*parts).with_suffix(_SUFFIX).exists():
            return spec_from_file_location(name, _PACKAGE.joinpath(*parts).with_suffix(".py"))
        return None


# None while the compiled modules are in use.
why_unused = _why_unused()
if why_unused and any(_PACKAGE.rglob(f"*{_SUFFIX}")):
    sys.meta_path.insert(0, _SourceFinder())
