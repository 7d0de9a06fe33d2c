"""Command-line flags for settings. A flag reaches the code, and child processes, as its variable."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from otel_torch._config import parsers
from otel_torch._config.settings import HOOK_OPTIONS, OPTIONS, Option

_FLAGGED = {option.name: option for option in (*OPTIONS, *HOOK_OPTIONS) if option.help}
_REPEATABLE = ("headers", "spans", "skip")


def add_setting_flags(parser: argparse._ActionsContainer, *names: str) -> None:
    """Add the flags of the named settings, or of all."""
    for name in names or _FLAGGED:
        option = _FLAGGED[name]
        flags = ["--span", "--spans"] if name == "spans" else [f"--{name.replace('_', '-')}"]
        if option.parse is parsers.switch:
            parser.add_argument(*flags, dest=name, action=argparse.BooleanOptionalAction, help=option.help)
        else:
            action = "append" if name in _REPEATABLE else "store"
            described = f"{option.help} ({option.accepts})"
            parser.add_argument(*flags, dest=name, action=action, type=_checked(option), help=described)


def flag_variables(arguments: argparse.Namespace) -> dict[str, str]:
    """The `OTEL_TORCH_*` variables that stand for the flags given."""
    return {
        option.variable: ",".join(value) if isinstance(value, list) else str(value)
        for name, option in _FLAGGED.items()
        if (value := getattr(arguments, name, None)) is not None
    }


def _checked(option: Option) -> Callable[[str], str]:
    def check(text: str) -> str:
        try:
            value = option.read(text, "it")
        except (TypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return str(value) if option.name == "directory" else text

    return check
