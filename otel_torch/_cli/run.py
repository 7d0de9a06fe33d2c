"""`otel-torch run`: runs a command with every Python process under it instrumented."""

from __future__ import annotations

import argparse
import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from otel_torch._cli.endings import note_endings
from otel_torch._cli.flags import add_setting_flags, flag_variables
from otel_torch._cli.signal_probe import GroupSignalProbe
from otel_torch._common import launched
from otel_torch._config import parsers
from otel_torch._config.settings import sdk_disabled

_BOOTSTRAP = Path(__file__).parents[1] / "_bootstrap" / "site"
# The signals that schedulers and people send to a job.
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGQUIT)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    add_setting_flags(parser)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="such as: torchrun --nproc-per-node 2 train.py"
    )
    parser.set_defaults(fail=parser.error)


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command
    if command[:1] == ["--"]:
        command = command[1:]
    elif problem := _stray_word(command):
        arguments.fail(problem)
    if not command:
        arguments.fail("give a command to run, as in: otel-torch run -- python train.py")
    code = run_traced(command, flag_variables(arguments))
    if code < 0:
        _exit_by_signal(-code)
    return code


def _stray_word(words: list[str]) -> str | None:
    """Say what is wrong if these words, which follow our options with no `--`, do not begin a command."""
    # `true` and `yes` are programs too, so this mistake would run the wrong one and seem to succeed.
    if len(words) > 1 and words[0].lower() in parsers.SWITCH_WORDS:
        return f"unexpected {words[0]!r}: a switch takes no value, so write it as in --ops or --no-ops"
    if "--" not in words:
        return None
    # The `--` may be the command's own, as in `python train.py -- --lr 1` or `./train.sh -- --lr 1`.
    if shutil.which(words[0]) and (words.index("--") > 1 or os.sep in words[0]):
        return None
    return f"unexpected {words[0]!r} before --; only options may come there"


def run_traced(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Returns the exit code, or minus the signal that ended the command."""
    shared = tempfile.TemporaryDirectory(prefix="otel-torch-", ignore_cleanup_errors=True)
    with shared as folder, GroupSignalProbe(_FORWARDED) as probe:
        path = os.pathsep.join(filter(None, [str(_BOOTSTRAP), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, **variables, "PYTHONPATH": path, launched.FOLDER_VARIABLE: folder}
        began_ns = time.time_ns()
        try:
            # Launchers such as mpirun hand their ranks open descriptors.
            child = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            cause, advice = "no such command" if is_missing else error.strerror, _advice(command[0], error)
            print(f"otel-torch: cannot run {command[0]}: {cause}; {advice}", file=sys.stderr)
            return 127 if is_missing else 126
        code = _wait_for(child, probe)
        note_endings(Path(folder), child.pid, began_ns, code, variables)
        if not Path(folder, launched.MARK).exists() and not sdk_disabled():
            print(
                "otel-torch: nothing was traced on this machine. No process ran a module, a loader or a "
                "span; or its Python lacks otel-torch, or ignores PYTHONPATH. To check that Python, run it "
                "with -m otel_torch doctor.",
                file=sys.stderr,
            )
    return code


def _advice(program: str, error: OSError) -> str:
    if program.endswith(".py"):
        return "to run a script, put `python` before it"
    if not isinstance(error, FileNotFoundError):
        return "give an executable program, or put its interpreter, such as `bash`, before it"
    if " " in program:
        return "write the command without quotes around it"
    return "check its spelling, and that its environment is active"


def _wait_for(child: subprocess.Popen[bytes], probe: GroupSignalProbe) -> int:
    def forward(number: int, frame: object) -> None:
        # A second Ctrl-C or SIGTERM would cut the command's clean-up short.
        if not probe.also_got(number):
            child.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in _FORWARDED}
    try:
        return child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _exit_by_signal(number: int) -> None:
    """End by the same signal as the command did, without overwriting its core file."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
