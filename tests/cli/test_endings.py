"""What `otel-torch run` says for a command that fails before anything is traced."""

import pytest

import otel_torch
from tests.support.processes import free_port

TRAIN = """
    import torch

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.utils.data.DataLoader(torch.ones(6, 4)):
        model(batch).sum().backward()
        optimizer.step()
"""


def run(jobs, *command, flags=(), expect=0, **options):
    return jobs.command("otel-torch", "run", *flags, "--", *command, expect=expect, **options)


def report_on(jobs):
    return otel_torch.load(jobs.directory / "traces").report


@pytest.mark.parametrize("flags", [(), ("--run-id", "nightly")])
def test_failure_is_not_hidden_by_the_healthy_run_before(jobs, flags):
    run(jobs, "python", jobs.write(TRAIN), flags=flags)
    assert report_on(jobs)["state"] == "finished"

    run(jobs, "python", "-c", "import no_such_package", flags=flags, expect=1)
    report = jobs.command("otel-torch", "report", "traces", "--fail-on", "failed", expect=3)
    assert "Failed. The job exited with code 1 before anything was traced." in report.stdout

    run(jobs, "python", jobs.write(TRAIN), flags=flags)
    assert report_on(jobs)["state"] == "finished"


def test_syntax_error_under_torchrun(jobs):
    torchrun = ("torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    run(jobs, *torchrun, jobs.write("import torch,"), flags=("--directory", "traces"), expect=1)

    report = report_on(jobs)
    assert (report["state"], report["findings"][0]["details"]["untraced"]) == ("failed", True)


def test_command_that_is_killed(jobs):
    run(jobs, "sh", "-c", "kill -9 $$", flags=("--directory", "traces"), expect=-9)
    assert report_on(jobs)["verdict"].startswith("The job was killed by SIGKILL before anything was traced.")


def test_ranks_on_other_machines_tell_their_own_story(jobs):
    script = jobs.write(TRAIN + "    raise ValueError('bad batch')")
    # There, as under `srun`, the folder that `otel-torch run` shares with its processes does not exist.
    run(jobs, "env", "_OTEL_TORCH_LAUNCH=/nonexistent", "python", script, flags=("--run-id", "a"), expect=1)

    assert [finding["details"].get("error") for finding in report_on(jobs)["findings"]] == [
        "ValueError: bad batch"
    ]


@pytest.mark.parametrize(
    ("command", "code", "flags", "env"),
    [
        ("true", 0, ("--directory", "traces"), {}),
        ("false", 1, ("--directory", "traces"), {"OTEL_SDK_DISABLED": "true"}),
        ("false", 1, (), {"OTEL_TRACES_EXPORTER": "none"}),
        ("false", 1, ("--endpoint", "127.0.0.1:1"), {}),
    ],
)
def test_nothing_is_written_without_a_failure_or_where_traces_do_not_go(jobs, command, code, flags, env):
    (traces := jobs.directory / "traces").mkdir()
    run(jobs, command, flags=flags, env=env, expect=code)
    assert not list(traces.iterdir())


def test_directory_that_cannot_be_written_leaves_the_exit_code_alone(jobs):
    (jobs.directory / "file").touch()
    process = run(jobs, "sh", "-c", "exit 5", flags=("--directory", "file/traces"), expect=5)
    assert "Traceback" not in process.stderr
