"""`otel-torch run` puts this folder on PYTHONPATH, so every Python process under it starts here.

It may be any version of Python, with or without otel_torch. Nothing more is loaded until torch is.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _arm(_module: object) -> None:
    torch = sys.modules.get("torch")
    ours = sys.modules.get("otel_torch")
    # One may be importing the other; its own turn will come.
    if any(
        getattr(getattr(m, "__spec__", None), "_initializing", False) and m is not _module
        for m in (torch, ours)
    ):
        return
    try:
        from otel_torch._bootstrap import automatic
    except ImportError as error:
        sys.stderr.write("otel-torch: {} is not traced: {}\n".format(sys.executable, error))  # noqa: UP032
        return
    automatic.begin()


def _watch_imports() -> None:
    # By its path, since importing the package would cost every process a tenth of a second.
    from importlib.machinery import SourceFileLoader

    loader = SourceFileLoader("_otel_torch_imports", os.path.join(_HERE, "..", "..", "_common", "imports.py"))
    imports = type(sys)(loader.name)
    loader.exec_module(imports)
    imports.when_imported("torch", _arm)
    imports.when_imported("otel_torch", _arm)


def _run_hidden_sitecustomize() -> None:
    """Import the one that this file hides. The path is then as it would have been."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if sys.version_info >= (3, 10):  # noqa: UP036
    _watch_imports()
_run_hidden_sitecustomize()
