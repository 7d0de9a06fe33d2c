"""The `otel-torch` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from otel_torch._common.version import __version__

# Each command's purpose, and the arguments of an example.
COMMANDS = {
    "run": (
        "run a command with every Python process under it traced",
        "--endpoint localhost:4318 -- torchrun --nproc-per-node 2 train.py",
    ),
    "demo": ("train a small transformer on two ranks, one of them faulty, and report on it", "--fault hang"),
    "report": ("say where the time went, and which rank is slow, stuck or dead", "traces --html report.html"),
    "watch": ("follow a running job, and announce what goes wrong", "http://localhost:16686 --json"),
    "compare": ("say whether one run is slower than another, and where", "before after --fail-above 5"),
    "send": ("send saved or spooled traces to a backend", "traces --endpoint localhost:4318"),
    "doctor": (
        "show the settings in force, send one span, and say what is wrong",
        "--endpoint localhost:4318",
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="otel-torch",
        description="OpenTelemetry tracing for PyTorch.",
        epilog="To see it work, run `otel-torch demo`. Each command has a --help of its own.",
    )
    parser.add_argument("--version", action="version", version=f"otel-torch {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (purpose, example) in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog=f"example:\n  otel-torch {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        # Only the chosen command is imported, so that none pays for another's libraries.
        if words[:1] == [name]:
            command = importlib.import_module(f"otel_torch._cli.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    if not words:
        parser.print_help(sys.stderr)
        return 2
    arguments = parser.parse_args(words)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 130
