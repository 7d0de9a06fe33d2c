"""`otel-torch run` and `otel-torch demo`, as users type them."""

import os
import signal
import sys

import pytest

from tests.support.processes import free_port, wait_until
from tests.support.traces import read_directory

RUN = ("otel-torch", "run")

DDP = """
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.utils.data.DataLoader(torch.ones(6, 4), 2):
        model(batch).sum().backward()
        optimizer.step()
    dist.destroy_process_group()
"""


def test_unmodified_script_under_torchrun(jobs):
    torchrun = ("torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    process = jobs.command(*RUN, "--", *torchrun, jobs.write(DDP, "train.py"))

    (run,) = (jobs.directory / "traces").iterdir()
    spans = read_directory(run)
    steps = spans.of_kind("step")
    assert [step["torch.step"] for step in steps] == [0, 1, 2]
    for step in steps:
        assert sorted(rank.name for rank in step.children) == ["rank 0", "rank 1"]
        for rank in step.children:
            phases = [span.name for span in rank.children if span.kind == "phase"]
            assert phases == ["data", "forward", "backward", "optimizer"]
            assert (rank["torch.local_rank"], rank["torch.world_size"]) == (rank["torch.rank"], 2)
    assert {span.resource["service.name"] for span in spans} == {"train"}
    assert len({span.resource["process.pid"] for span in spans}) == 2, "the launcher was traced"
    assert process.stderr.count("otel-torch report") == process.stderr.count("s traced") == 1


def test_functions_named_by_flag(jobs):
    jobs.write("def tokenize():\n    pass\n", "text.py")
    script = """
        import torch
        from text import tokenize

        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)

        def get_batch():
            tokenize()
            return torch.ones(2, 3)

        class Meter:
            @staticmethod
            def log():
                pass

        for _ in range(2):
            (get_batch() * weight).sum().backward()
            optimizer.step()
            Meter.log()
    """
    targets = [
        "__main__:get_batch=data",
        "text:tokenize",
        "train:Meter.log=log",
        "__main__:absent",
        "no.such:name",
    ]
    flags = [word for target in targets for word in ("--span", target)]
    process = jobs.command(*RUN, *flags, "--skip", "gc", "--", "python", jobs.write(script, "train.py"))

    tree = "step(rank 0(data(tokenize), backward, optimizer, log))"
    assert read_directory(jobs.directory / "traces").trees() == [tree] * 2
    missing = [line.split()[1] for line in process.stderr.splitlines() if "never found" in line]
    assert missing == ["__main__:absent", "no.such:name"]


def test_process_that_never_trains_is_left_alone(jobs):
    (jobs.directory / "site").mkdir()
    jobs.write("greeting = 'from my own'", "site/sitecustomize.py")
    script = """
        import json, os, sitecustomize, sys
        loaded = [name for name in sys.modules if name.startswith(("otel_torch", "opentelemetry", "torch"))]
        standard = {name: value for name, value in os.environ.items() if name.startswith("OTEL_EXPORTER")}
        print(json.dumps([sitecustomize.greeting, loaded, standard]))
        sys.exit(7)
    """
    env = {"PYTHONPATH": jobs.directory / "site", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}
    command = (*RUN, "--endpoint", "127.0.0.1:2", "--", sys.executable, jobs.write(script))
    process = jobs.command(*command, env=env, expect=7)
    assert process.result == ["from my own", [], {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}]
    assert "nothing was traced" in process.stderr
    assert not (jobs.directory / "traces").exists()


def test_spans_need_no_torch(jobs):
    script = "import otel_torch, sys\nwith otel_torch.span('work'): assert 'torch' not in sys.modules"
    process = jobs.command(*RUN, "--service-name", "mine", "python", "-c", script)
    assert read_directory(jobs.directory / "traces").one("work").resource["service.name"] == "mine"
    assert "nothing was traced" not in process.stderr


@pytest.mark.parametrize(("number", "code"), [(signal.SIGUSR1, 3), (signal.SIGINT, 3), (signal.SIGTERM, -15)])
def test_signals_and_exit_code_pass_through(jobs, number, code):
    script = """
        import signal, sys, time
        for number in (signal.SIGUSR1, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(3))
        print("ready", flush=True)
        time.sleep(600)
    """
    process = jobs.start_command(*RUN, "--", "python", jobs.write(script))
    wait_until(lambda: process.stdout)
    os.kill(process.pid, number)
    process.wait(expect=code)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (
            ["--sample-every", "0", "--", "touch", "ran"],
            2,
            "--sample-every: it accepts a whole number from 1",
        ),
        (["--span", "get_batch", "--", "touch", "ran"], 2, "module:qualname[=name]"),
        (["--ops", "true", "--", "touch", "ran"], 2, "a switch takes no value"),
        (["--ops", "true", "touch", "ran"], 2, "a switch takes no value"),
        (["--span", "a:b", "c:d", "--depth", "1", "--", "touch", "ran"], 2, "unexpected 'c:d' before --"),
        (["touch", "--", "ran"], 2, "unexpected 'touch' before --"),
        (["--"], 2, "give a command"),
        (["--", "absent.py"], 127, "put `python` before it"),
    ],
)
def test_wrong_command_line_launches_nothing(jobs, words, code, message):
    assert message in jobs.command(*RUN, *words, expect=code).stderr
    assert not (jobs.directory / "ran").exists()


@pytest.mark.parametrize("separator", [["--"], []])
def test_a_command_keeps_a_double_dash_of_its_own(jobs, separator):
    assert jobs.command(*RUN, *separator, "echo", "a", "--", "b").stdout == "a -- b\n"


def test_a_signal_to_the_whole_group_arrives_once(jobs):
    script = """
        import signal, sys
        got = []
        signal.signal(signal.SIGUSR1, lambda *_: (got.append(1), print("got", flush=True)))
        signal.signal(signal.SIGUSR2, lambda *_: sys.exit(len(got)))
        print("ready", flush=True)
        while True:
            signal.pause()
    """
    process = jobs.start_command(*RUN, "--", "python", jobs.write(script))
    wait_until(lambda: process.stdout)
    process.kill(signal.SIGUSR1)
    wait_until(lambda: "got" in process.stdout)
    os.kill(process.pid, signal.SIGUSR2)
    process.wait(expect=1, timeout=60)
