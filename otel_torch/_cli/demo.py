"""`otel-torch demo`: trains a small transformer on two ranks, one of them faulty, and reports on it."""

from __future__ import annotations

import argparse
import shutil
import socket
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from otel_torch._cli.flags import add_setting_flags, flag_variables
from otel_torch._cli.main import main
from otel_torch._cli.run import run_traced
from otel_torch._cluster.agreement import new_attempt_id
from otel_torch._config.settings import Settings


class _Fault(NamedTuple):
    description: str
    steps: int = 40
    ends_job: bool = False


_FAULTS = {
    "slow": _Fault("has a slow loader"),
    "hang": _Fault("will hang halfway, until the other gives up on it", ends_job=True),
    "crash": _Fault("will crash halfway", ends_job=True),
    # Growth takes a few seconds of readings to show.
    "leak": _Fault("leaks memory", steps=250),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_flags(parser, "endpoint", "protocol", "headers", "directory")
    parser.add_argument("--fault", choices=_FAULTS, default="slow", help="what goes wrong on rank 1")
    parser.add_argument("--steps", type=int, help="how many steps to train for")


def run(arguments: argparse.Namespace) -> int:
    fault = _FAULTS[arguments.fault]
    steps = fault.steps if arguments.steps is None else arguments.steps
    directory = Path(arguments.directory or Settings().default_directory)
    run_id = f"demo-{new_attempt_id()}"
    variables = {
        **flag_variables(arguments),
        "OTEL_TORCH_DIRECTORY": str(directory),
        "OTEL_TORCH_RUN_ID": run_id,
        "OTEL_TORCH_SERVICE_NAME": "demo",
        "OTEL_TORCH_SERVICE_PER_RANK": "true",
        "OTEL_TORCH_PRINT_SUMMARY": "false",
        # torch warns where NumPy is missing, which the demo does not need.
        "PYTHONWARNINGS": "ignore:Failed to initialize NumPy",
        # gloo would otherwise listen on the address of the host's name.
        "GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo")),
    }
    if arguments.fault == "hang":
        variables["OTEL_TORCH_STALL_TIMEOUT"] = "5"
    # The report names lines of the user's code and not of a library's, so the job runs from a copy.
    script = directory / "otel_torch_demo.py"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(__file__).with_name("demo_job.py"), script)
    except OSError as error:
        print(
            f"otel-torch: cannot write {script}: {error.strerror}. Give another --directory.", file=sys.stderr
        )
        return 1
    print(f"Training for {steps} steps on two ranks. One {fault.description}.", flush=True)
    with tempfile.TemporaryDirectory() as store_directory:
        code = run_traced(
            [sys.executable, str(script), store_directory, str(steps), arguments.fault], variables
        )
    if code and not fault.ends_job:
        return 1
    print()
    return main(["report", str(directory), "--run", run_id, "--html", str(directory / f"{run_id}.html")])
