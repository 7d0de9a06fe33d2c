"""Imports run one way, as docs/architecture.md says."""

import ast

from tests.support.processes import ROOT

PACKAGE = ROOT / "otel_torch"
# Each may import those before it.
ORDER = """_native _version _names _caching _faults _pacing _imports _launched _compiling _finished
    _attributes _values _settings _clocks _cluster _tracing _export _analysis _pipeline _hooks _logging
    _notebook _runtime _api _automatic _instrumentor integrations _cli __main__ __init__""".split()


def imports():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((part, f"{node.module}.{name.name}".split(".")) for name in node.names)
            elif isinstance(node, ast.Import):
                yield from ((part, name.name.split(".")) for name in node.names)


def test_imports_run_one_way():
    ours = {(part, name[1]) for part, name in imports() if name[0] == "otel_torch"}
    assert {(part, other) for part, other in ours if ORDER.index(other) > ORDER.index(part)} == set()


def test_analysis_and_export_never_import_torch():
    assert not {part for part, name in imports() if name[0] == "torch"} & {"_analysis", "_export"}
