"""The compiled modules are in use wherever they can be, and their sources wherever they cannot."""

import json
import shutil
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

from tests.support.processes import ROOT

PACKAGE = ROOT / "otel_torch"
DECLARED = [path.relative_to(ROOT).with_suffix("") for path in sorted(PACKAGE.rglob("*.pxd"))]

pytestmark = pytest.mark.skipif(
    not any(PACKAGE.glob(f"*{EXTENSION_SUFFIXES[0]}")), reason="installed without a C compiler"
)

TRACES_AND_LISTS = """
import importlib, json, pathlib, sys
import otel_torch

sys.path_importer_cache.clear()
otel_torch.configure(print_summary=False)
with otel_torch.step(), otel_torch.span("work"):
    pass
assert otel_torch.flush(60) and otel_torch.stats()["recorded"] == 3
print(json.dumps([importlib.import_module(name).__file__ for name in sys.argv[1:]]))
"""


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "checkout"
    shutil.copytree(PACKAGE, root / "otel_torch", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "hatch_build.py", root)
    return root


def kinds_of_file(jobs, checkout, setting=""):
    names = [".".join(path.parts) for path in DECLARED]
    env = {"PYTHONPATH": str(checkout), "OTEL_TORCH_COMPILED": setting}
    files = json.loads(jobs.run(TRACES_AND_LISTS, *names, env=env, fresh=True).stdout)
    assert all(file.startswith(str(checkout)) for file in files)
    return {file.rpartition(".")[2] for file in files}


@pytest.mark.parametrize(("setting", "kind"), [("", "so"), ("true", "so"), ("false", "py"), (" OFF", "py")])
def test_variable_chooses_for_every_module(jobs, checkout, setting, kind):
    assert kinds_of_file(jobs, checkout, setting) == {kind}


@pytest.mark.parametrize("change", ["source", "declarations", "library"])
def test_changed_checkout_runs_its_sources(jobs, checkout, change):
    module = checkout / DECLARED[-1]
    if change == "library":
        module.with_suffix(EXTENSION_SUFFIXES[0]).unlink()
    else:
        module.with_suffix(".py" if change == "source" else ".pxd").touch()
    assert kinds_of_file(jobs, checkout) == {"py"}


def test_installed_package_ignores_the_times_of_its_files(jobs, checkout):
    (checkout / "hatch_build.py").unlink()
    (checkout / DECLARED[-1]).with_suffix(".py").touch()
    assert kinds_of_file(jobs, checkout) == {"so"}


@pytest.mark.parametrize(
    ("setting", "said"), [("", ", compiled"), ("0", "not compiled, since OTEL_TORCH_COMPILED is off")]
)
def test_doctor_says_which(jobs, setting, said):
    assert said in jobs.command("otel-torch", "doctor", env={"OTEL_TORCH_COMPILED": setting}).stdout
