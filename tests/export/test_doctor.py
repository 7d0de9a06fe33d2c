import sys
import textwrap

import pytest

from tests.export.batches import steps, within
from tests.support.otlp_server import Answer

DOCTOR = """
    import sys
    from otel_torch._cli.main import main
    sys.exit(main(["doctor", *sys.argv[1:]]))
"""


@pytest.fixture
def doctor(jobs):
    def run(*flags, expect, **env):
        process = jobs.run(DOCTOR, *flags, env=env, expect=expect)
        return process.stdout + process.stderr

    return run


def test_it_shows_what_is_in_force_sends_one_span_and_hides_credentials(doctor, server, tmp_path):
    output = doctor(
        "--endpoint", server.endpoint.replace("//", "//me:secret1@"),
        "--protocol", server.protocol,
        "--headers", "key=secret2",
        "--directory", "out",
        expect=0,
        RANK=3, WORLD_SIZE=8, OTEL_TORCH_SAMPLE_EVERY=7,
        OTEL_EXPORTER_OTLP_HEADERS="key=secret3", OTEL_EXPORTER_OTLP_ENDPOINT="http://unused?key=secret4",
    )  # fmt: skip
    (span,) = server.spans()
    for expected in (
        span.trace_id,
        "7  (from OTEL_TORCH_SAMPLE_EVERY)",
        "3 of 8",
        "clock",
        "No problems found",
    ):
        assert expected in output
    assert "secret" not in output
    assert not (tmp_path / "out").exists()


def test_it_names_each_problem_and_its_mend(doctor, deliver, http_server, tmp_path):
    http_server.stop()
    earlier = deliver(**http_server.settings)
    earlier.submit(steps(1))
    earlier.shutdown(within())
    output = doctor(expect=1, **http_server.env, OTEL_TORCH_ENDPONT="x", OTEL_TORCH_MAX_DISK="lots")
    problems = output.partition("Problems\n")[2]
    for expected in (
        "Connection refused",
        "the nearest is OTEL_TORCH_ENDPOINT",
        "OTEL_TORCH_MAX_DISK accepts a size",
        f"otel-torch send {tmp_path}/traces/run/spool",
    ):
        assert expected in problems


def test_it_reports_a_refusal_and_a_directory_that_cannot_be_written(doctor, http_server, tmp_path):
    http_server.default = Answer(401, "unknown key secret1")
    (tmp_path / "file").touch()
    output = doctor("--headers", "key=secret1", "--directory", "file/traces", expect=1, **http_server.env)
    assert "check the credentials" in output
    assert "no spans will be saved" in output
    assert "secret" not in output


@pytest.mark.parametrize(("name", "value"), [("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none")])
def test_it_says_when_tracing_is_off(doctor, name, value):
    assert f"- {name}={value}" in doctor(expect=1, **{name: value})


def test_it_lists_a_hook_whose_private_name_has_gone(jobs):
    script = "import torch; del torch.autograd._engine_run_backward\n" + textwrap.dedent(DOCTOR)
    process = jobs.run(script, "--directory", "out", expect=1)
    assert "the backward hook is off" in process.stdout


def test_reader_that_has_gone_is_no_error(jobs):
    pipeline = f"set -o pipefail; {sys.executable} -m otel_torch doctor | true"
    assert jobs.command("bash", "-c", pipeline).stderr == ""
