"""Compiles the modules that run in every step: each one that has a `.pxd` file beside it.

They are plain Python, and run as that wherever this cannot compile them. See docs/architecture.md.
"""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

from Cython.Build import cythonize
from Cython.Compiler import Options
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension

PACKAGE = Path("otel_torch")
DIRECTIVES = {
    # Only the .pxd files give types. By its annotation, a `tuple` would refuse a `torch.Size`.
    "annotation_typing": False,
    # A mistake of ours must be an exception, which is caught, and never a crash.
    "nonecheck": True,
    "auto_pickle": False,
    "binding": False,
}
# The last stops the build where a compiled method is used as a value, which Cython gets wrong.
FLAGS = ["-O2", "-g0", "-fno-plt", "-Wno-array-bounds", "-Werror=incompatible-pointer-types"]
MAX_JOBS = 8


class CompilingHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        try:
            places = compile_modules()
        except Exception as error:
            self.app.display_warning(f"otel-torch is not compiled, so it will cost more CPU: {error}")
            return
        build_data.update(pure_python=False, infer_tag=True)
        if version == "editable":
            put_in_place(places)
        else:
            build_data["force_include"] |= {str(built): str(place) for built, place in places.items()}


def compile_modules() -> dict[Path, Path]:
    """Each library that was built, and its place in the package. They work only all together."""
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise RuntimeError("the compiled modules rely on CPython's GIL")
    # Or freeing a long chain of records would overflow the stack. Cython takes it as no directive.
    Options.get_directive_defaults()["trashcan"] = True
    modules = [declarations.with_suffix("") for declarations in sorted(PACKAGE.rglob("*.pxd"))]
    extensions = [
        Extension(".".join(path.parts), [f"{path}.py"], extra_compile_args=FLAGS) for path in modules
    ]
    in_c = cythonize(extensions, build_dir="build/c", compiler_directives=DIRECTIVES, quiet=True)
    command = Distribution({"ext_modules": in_c}).get_command_obj("build_ext")
    command.parallel = min(os.cpu_count() or 1, MAX_JOBS)
    command.ensure_finalized()
    command.run()
    return {Path(built): Path(built).relative_to(command.build_lib) for built in command.get_outputs()}


def put_in_place(places: dict[Path, Path]) -> None:
    # Removed, and not overwritten: a running process may have them mapped.
    for old in PACKAGE.rglob(f"*{sysconfig.get_config_var('EXT_SUFFIX')}"):
        old.unlink()
    for built, place in places.items():
        shutil.copy(built, place)
