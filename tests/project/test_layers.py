"""Imports run one way, as docs/internals.md says."""

import ast
import graphlib

from tests.support.processes import ROOT

PACKAGE = ROOT / "otel_torch"
# Each may import those before it. The runtime calls `notebook`; the rest of `_bootstrap` calls the runtime.
ORDER = """_common _config _cluster _clocks _recording _steps _monitors _export _pipeline _hooks
    _report _bootstrap.notebook _runtime _api _bootstrap integrations _cli __main__ __init__""".split()


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(path): path for path in PACKAGE.rglob("*.py")}


def imported_by(module):
    """Every import counts, those inside a function or for type checking too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            for name in node.names:
                submodule = f"{node.module}.{name.name}"
                yield submodule if submodule in MODULES else node.module
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def part_of(module):
    inner = module.partition(".")[2] or "__init__"
    return next(part for part in ORDER if f"{inner}.".startswith(f"{part}."))


def test_each_part_imports_only_those_before_it():
    edges = {(module, other) for module in MODULES for other in imported_by(module) if other in MODULES}
    assert {(a, b) for a, b in edges if ORDER.index(part_of(b)) > ORDER.index(part_of(a))} == set()


def test_the_report_and_export_never_import_torch():
    with_torch = {m for m in MODULES if any(other.split(".")[0] == "torch" for other in imported_by(m))}
    assert not {part_of(module) for module in with_torch} & {"_report", "_export"}


def test_no_files_import_each_other():
    graph = {module: set(imported_by(module)) & MODULES.keys() for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)
