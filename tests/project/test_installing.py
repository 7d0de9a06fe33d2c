"""The package as a stranger gets it: built, and installed outside the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.install


def uv(*words, cwd=None):
    program = shutil.which("uv") or ROOT / ".venv" / "bin" / "uv"
    subprocess.run([program, "--quiet", *map(str, words)], cwd=cwd, check=True)


def build_wheel(directory):
    uv("build", "--out-dir", directory, cwd=ROOT)
    (path,) = directory.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        assert {"py.typed", "LICENSE"} <= {Path(name).name for name in wheel.namelist()}
    return path


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_runs_in_a_clean_environment(jobs, tmp_path, source):
    requirement = f"otel-torch @ git+{ROOT.as_uri()}"
    if source != "git":
        requirement = build_wheel(tmp_path / "dist")
        assert requirement.name.endswith("-py3-none-any.whl")
    environment = tmp_path / "clean"
    uv("venv", "--python", sys.executable, environment)
    uv(
        "pip",
        "install",
        "--python",
        environment,
        "--constraints",
        ROOT / "requirements" / "dev.txt",
        requirement,
    )

    outside = {"PYTHONPATH": "", "PATH": f"{environment / 'bin'}:/usr/bin:/bin"}
    where = jobs.command("python", "-c", "import otel_torch; print(otel_torch.__file__)", env=outside).stdout
    assert where.startswith(str(environment))
    jobs.command("otel-torch", "doctor", env=outside)
    demo = jobs.command("otel-torch", "demo", env=outside)
    assert "Rank 1 is slow in data" in demo.stdout
    assert "Warning" not in demo.stderr
    shutil.rmtree(environment)
