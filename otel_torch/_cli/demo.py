"""`otel-torch demo`: trains a small transformer on two ranks, one of them slow, and reports on it."""

from __future__ import annotations

import argparse
import socket
import sys
import tempfile
from pathlib import Path

from otel_torch._cli.flags import add_setting_flags, flag_variables
from otel_torch._cli.main import main
from otel_torch._cli.run import run_traced
from otel_torch._cluster.agreement import new_attempt_id
from otel_torch._settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_flags(parser, "endpoint", "protocol", "headers", "directory")
    parser.add_argument("--steps", type=int, default=40, help="how many steps to train for")


def run(arguments: argparse.Namespace) -> int:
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
    print(f"Training for {arguments.steps} steps on two ranks. One has a slow loader.", flush=True)
    with tempfile.TemporaryDirectory() as meeting_place:
        code = run_traced(
            [sys.executable, "-m", f"{__package__}.demo_job", meeting_place, str(arguments.steps)], variables
        )
    if code:
        return 1
    print()
    return main(["report", str(directory), "--run", run_id, "--html", str(directory / f"{run_id}.html")])
