"""`otel-torch doctor`: shows the settings in force, tries each destination, and says what is wrong."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import logging
import os
import platform
import re
from collections.abc import Collection
from importlib.metadata import version

from otel_torch import _hooks
from otel_torch._cli.doctor_gpu import check_gpu, cuda_variables
from otel_torch._cli.flags import add_setting_flags, flag_variables
from otel_torch._cli.output import show
from otel_torch._cluster.placement import find_placement
from otel_torch._common.faults import logger
from otel_torch._common.version import __version__
from otel_torch._config import parsers
from otel_torch._config.settings import (
    HOOK_OPTIONS,
    OPTIONS,
    RETIRED_VARIABLES,
    WEBHOOK_VARIABLE,
    Settings,
    hook_settings_from,
    sdk_disabled,
    settings_from,
)
from otel_torch._export.probe import probe_destinations

_OPTIONS = [option for option in (*OPTIONS, *HOOK_OPTIONS) if option.help]
# Any other standard variable may hold a credential, so only its name is shown.
_HARMLESS = re.compile(
    "_(ENDPOINT|PROTOCOL|COMPRESSION|TIMEOUT|INSECURE|CERTIFICATE|LIMIT|EXPORTER|SAMPLER|DISABLED|NAME)$"
)


class _Problems(logging.Handler):
    """Collects what a job would log as warnings."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.found: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.found.append(record.getMessage().removeprefix("otel-torch: "))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="check device time on this machine's GPU instead, in under a minute",
    )
    add_setting_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    flags = flag_variables(arguments)
    os.environ.update(flags)
    problems = _Problems()
    logger.addHandler(problems)
    try:
        _show("Versions", _versions().items())
        if arguments.gpu:
            _show("CUDA variables", cuda_variables().items())
            _show("Device time", check_gpu())
        else:
            _check_settings(flags)
    finally:
        logger.removeHandler(problems)
    show("Problems" if problems.found else "No problems found.")
    for problem in problems.found:
        show(f"  - {problem}")
    return 1 if problems.found else 0


def _check_settings(flags: dict[str, str]) -> None:
    settings = settings_from({})
    _show("Settings", _settings_in_force(settings, flags).items())
    _show("Standard variables", _standard_variables().items())
    _show("This process", {"rank": _rank(), "clock": _clock(settings), "hooks": _hook_state()}.items())
    _warn_of_misspelt_variables()
    if sdk_disabled():
        logger.warning("OTEL_SDK_DISABLED=true turns tracing off; unset it")
    else:
        _show("Destinations", dict(probe_destinations(settings)).items())


def _show(title: str, rows: Collection[tuple[str, str]]) -> None:
    if rows:
        width = max(len(name) for name, _ in rows)
        show("\n".join([title, *(f"  {name:{width}}  {value}" for name, value in rows), ""]))


def _versions() -> dict[str, str]:
    others = {name: version(name) for name in ("torch", "opentelemetry-sdk")}
    return {"otel-torch": __version__, "Python": platform.python_version(), **others}


def _settings_in_force(settings: Settings, flags: dict[str, str]) -> dict[str, str]:
    values = vars(settings) | vars(hooks := hook_settings_from({}))
    defaults = {field.name: field.default for kind in (settings, hooks) for field in dataclasses.fields(kind)}
    rows = {}
    for option in _OPTIONS:
        value = values[option.name]
        if option.variable not in flags and value == defaults[option.name]:
            rows[option.name] = "not set" if value in (None, (), frozenset()) else str(value)
            continue
        shown = f"{len(value)}, not shown" if option.secret else os.environ[option.variable]
        if option.parse is parsers.endpoint:
            shown = parsers.without_credentials(shown)
        rows[option.name] = f"{shown}  (from {'its flag' if option.variable in flags else option.variable})"
    return rows


def _standard_variables() -> dict[str, str]:
    rows = {}
    for name, value in sorted(os.environ.items()):
        if value and name.startswith("OTEL_") and not name.startswith("OTEL_TORCH_"):
            rows[name] = parsers.without_credentials(value) if _HARMLESS.search(name) else "set, not shown"
    return rows


def _warn_of_misspelt_variables() -> None:
    known = [*[option.variable for option in _OPTIONS], WEBHOOK_VARIABLE, *RETIRED_VARIABLES]
    for name in sorted(os.environ):
        if name.startswith("OTEL_TORCH_") and name not in known:
            (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
            logger.warning("%s is not a setting; the nearest is %s", name, nearest)


def _rank() -> str:
    place = find_placement()
    if place.source == "none":
        return "0 of 1, since no launcher's variables are set"
    return f"{place.rank} of {place.world_size}, on node {place.node_rank}, from {place.source}'s variables"


def _clock(settings: Settings) -> str:
    """Counting devices makes no CUDA context, so a job that is using them is not disturbed."""
    if settings.clock == "host":
        return "host, as the setting says"
    import torch

    from otel_torch._clocks import cudart

    if not (devices := torch.cuda.device_count()):
        reason = "torch sees no CUDA device"
    elif not cudart.is_usable():
        reason = "device time is not known to be safe on this build of torch"
    else:
        return f"cuda, on whichever of the {devices} visible devices the job uses"
    if settings.clock == "cuda":
        logger.warning("clock is set to cuda, but %s; spans will have the host's times", reason)
    return f"host, since {reason}"


def _hook_state() -> str:
    """Each hook that does not fit has logged why."""
    off = _hooks.unavailable()
    return f"{', '.join(off)} do not fit this torch" if off else "all fit this torch"
