"""The `otel-torch` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from otel_torch._version import __version__

COMMANDS = {
    "run": "run a command with every Python process under it traced",
    "demo": "train a small transformer on two ranks, one of them slow, and report on it",
    "report": "say which rank is slow or stuck, and why",
    "send": "send saved or spooled traces to a backend",
    "doctor": "show the settings in force, send one span, and say what is wrong",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="otel-torch", description="OpenTelemetry tracing for PyTorch.")
    parser.add_argument("--version", action="version", version=f"otel-torch {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}."
        )
        # Only the chosen command is imported, so that none pays for another's libraries.
        if words[:1] == [name]:
            command = importlib.import_module(f"otel_torch._cli.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(words)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 130
