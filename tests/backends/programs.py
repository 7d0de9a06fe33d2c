"""Where `tests/backends/install` puts the programs that the backend tests run.

A place is named after the files that pin its content, so checkouts share it and a new pin gets a new one.
"""

import hashlib
import os
from pathlib import Path

HERE = Path(__file__).parent
DEPLOY = HERE.parents[1] / "deploy"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-torch"


def _place(name, pins):
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(HERE.glob(pins))))
    return CACHE / f"{name}-{digest.hexdigest()[:12]}"


JAEGER = _place("jaeger", "jaeger/go.*")
COLLECTOR = _place("collector", "collector/*go*")
CONDA = _place("conda", "conda.txt")
COMPOSE, KUBECTL, SHELLCHECK = (CONDA / "bin" / name for name in ("docker-compose", "kubectl", "shellcheck"))
JAEGER_UI = _place("jaeger-ui", "conda.txt")
PERFETTO = _place("perfetto", "perfetto.txt")
PROMETHEUS = _place("prometheus", "prometheus.txt")
TRACEQL = _place("traceql", "traceql/*.*")


def required(path):
    import pytest  # the installer reads this module before pytest is there

    if not path.exists():
        pytest.skip(f"{path.name} is not installed: run tests/backends/install")
    return path
