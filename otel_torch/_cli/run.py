"""`otel-torch run`: runs a command with every Python process under it instrumented."""

from __future__ import annotations

import argparse
import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from otel_torch._cli.flags import add_setting_flags, flag_variables
from otel_torch._cli.witness import Witness
from otel_torch._launched import MARKER_VARIABLE
from otel_torch._settings import sdk_disabled

_BOOTSTRAP = Path(__file__).with_name("bootstrap")
# Those that schedulers and people send to a job.
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGQUIT)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    add_setting_flags(parser)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="such as: torchrun --nproc-per-node 2 train.py"
    )
    parser.set_defaults(fail=parser.error)


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        arguments.fail("give a command to run, as in: otel-torch run -- python train.py")
    code = run_traced(command, flag_variables(arguments))
    if code < 0:
        _die_of(-code)
    return code


def run_traced(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Returns the exit code, or minus the signal that ended the command."""
    with tempfile.NamedTemporaryFile(prefix="otel-torch-") as marker, Witness(_PASSED_ON) as witness:
        path = os.pathsep.join(filter(None, [str(_BOOTSTRAP), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, **variables, "PYTHONPATH": path, MARKER_VARIABLE: marker.name}
        try:
            # Launchers such as mpirun hand their ranks open descriptors.
            child = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            hint = "; to run a script, put `python` before it" if command[0].endswith(".py") else ""
            print(f"otel-torch: cannot run {command[0]}: {error.strerror}{hint}", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        code = _wait_for(child, witness)
        if not marker.read() and not sdk_disabled():
            print(
                "otel-torch: nothing was traced on this machine. No process ran a module, a loader or a "
                "span; or its Python lacks otel-torch, or ignores PYTHONPATH.",
                file=sys.stderr,
            )
    return code


def _wait_for(child: subprocess.Popen[bytes], witness: Witness) -> int:
    def pass_on(number: int, frame: object) -> None:
        # A second Ctrl-C or SIGTERM would cut the command's clean-up short.
        if not witness.also_got(number):
            child.send_signal(number)

    previous = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
    try:
        return child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _die_of(number: int) -> None:
    """End as the command did, but leave its core file alone."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
