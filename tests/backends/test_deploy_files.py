"""The files that cannot run here, held against their programs' own parsers and against each other."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from otel_torch._common import names
from tests.backends import programs
from tests.backends.programs import DEPLOY
from tests.support.processes import ROOT

pytestmark = pytest.mark.backend

DASHBOARD = json.loads((DEPLOY / "grafana" / "training.json").read_text())
QUERIES = [
    *re.findall(r"^\{ .*", (ROOT / "docs/guides/queries.md").read_text(), re.MULTILINE),
    *(
        target["query"]
        for panel in DASHBOARD["panels"]
        for target in panel.get("targets", ())
        if "query" in target
    ),
]


def output(*argv, text=None):
    done = subprocess.run(argv, input=text, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def constants(holder):
    return {value for value in vars(holder).values() if isinstance(value, str)}


def compose_services(*flags):
    compose = programs.required(programs.COMPOSE)
    return json.loads(output(compose, *flags, "config", "--format", "json"))["services"]


def test_compose_gives_jaeger_and_a_profile_adds_tempo_prometheus_and_grafana():
    assert set(compose_services()) == {"jaeger"}
    assert set(compose_services("--profile", "tempo")) == {"jaeger", "tempo", "prometheus", "grafana"}


def test_compose_pins_images_keeps_data_and_publishes_on_loopback_only():
    services = compose_services("--profile", "tempo").values()

    published = [port["published"] for service in services for port in service["ports"]]
    assert len(set(published)) == len(published)
    for service in services:
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        mounts = service["volumes"]
        assert [mount["type"] for mount in mounts].count("volume") == 1
        assert all(Path(mount["source"]).is_file() for mount in mounts if mount["type"] == "bind")


def test_kubernetes_manifests_fit_the_schemas_and_carry_the_tested_configs():
    yaml = pytest.importorskip("yaml", reason="run tests/backends/install")
    kubernetes_validate = pytest.importorskip("kubernetes_validate", reason="run tests/backends/install")
    built = output(programs.required(programs.KUBECTL), "kustomize", DEPLOY)
    job = (DEPLOY / "kubernetes" / "training-job.yaml").read_text()
    resources = [*yaml.safe_load_all(built), *yaml.safe_load_all(job)]

    for resource in resources:
        kubernetes_validate.validate(resource, "1.34", strict=True)
    configs = {item["data"].get("config.yaml") for item in resources if item["kind"] == "ConfigMap"}
    assert configs >= {(DEPLOY / "collector" / f"{role}.yaml").read_text() for role in ("agent", "gateway")}
    (release,) = set(re.findall(r"opentelemetry-collector-contrib:(\S+)", built))
    assert f"collector/otelcol v{release}\n" in (programs.HERE / "collector" / "go.mod").read_text()


def test_the_slurm_script_passes_shellcheck():
    assert output(programs.required(programs.SHELLCHECK), DEPLOY / "slurm" / "train.sbatch") == ""


def test_queries_parse_with_grafanas_grammar():
    broken = '{ span:name = "forward" } | avg_over_time('
    checker = programs.required(programs.TRACEQL) / "check.mjs"

    assert json.loads(output("node", checker, text=json.dumps([*QUERIES, broken]))) == [broken]


def test_queries_name_only_attributes_and_kinds_that_exist():
    text = "\n".join(QUERIES)

    assert set(re.findall(r"\b(?:span|resource)\.([\w.]+)", text)) <= {"host.name", *constants(names)}
    assert set(re.findall(r'torch\.kind = "(\w+)"', text)) <= constants(names.Kind)
