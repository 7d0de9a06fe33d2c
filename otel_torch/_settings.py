"""Settings from arguments and `OTEL_TORCH_*` variables, checked and frozen.

The standard `OTEL_*` variables rank below these, and are read where they apply.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otel_torch import _values
from otel_torch._faults import warn_once

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter


@dataclass(frozen=True)
class Settings:
    endpoint: str | None = None  # as typed
    protocol: str | None = None
    headers: Mapping[str, str] | None = dataclasses.field(default=None, repr=False)
    directory: Path | None = None  # absolute
    max_disk: int = 5_000_000_000
    tracer_provider: TracerProvider | None = None
    exporter: SpanExporter | None = None
    meter_provider: MeterProvider | None = None
    service_name: str | None = None
    service_per_rank: bool = False
    run_id: str | None = None
    sample_every: int = 1
    ranks_per_trace: int = 32
    clock: str = "auto"
    stall_timeout: float = 120.0
    print_summary: bool = True
    log_level: int | None = None
    # Where files go if no directory is named. Fixed now, because the script may change directory later.
    default_directory: Path = dataclasses.field(default_factory=lambda: Path("traces").absolute())


@dataclass(frozen=True)
class HookSettings:
    depth: int = 0
    ops: bool = False
    spans: tuple[_values.SpanTarget, ...] = ()
    skip: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Option:
    """How one setting is read. `parse` takes an argument or text, and raises for a wrong one."""

    name: str
    parse: Callable[[Any], object]
    accepts: str
    help: str = ""  # empty for objects, which have no flag and no variable
    secret: bool = False

    @property
    def variable(self) -> str:
        return f"OTEL_TORCH_{self.name.upper()}"

    def read(self, value: object, label: str) -> Any:
        try:
            return self.parse(value)
        except (TypeError, ValueError) as error:
            given = "" if self.secret else f", not {_values.without_credentials(repr(value))}"
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{label} accepts {self.accepts}{given}") from None


_SWITCH = "true or false"
_COUNT = "a whole number from 1"

OPTIONS = (
    Option("endpoint", _values.endpoint, "host:port or an http(s) URL", "send spans here by OTLP"),
    Option("protocol", _values.protocol, "http/protobuf or grpc", "the OTLP protocol"),
    Option("headers", _values.headers, "a mapping, or name=value,name=value", "OTLP headers", secret=True),
    Option("directory", _values.directory, "a path", "write OTLP JSON Lines files here"),
    Option("max_disk", _values.size, "a size such as 500MB or 5GiB", "bound on a run's files and spool"),
    Option("tracer_provider", _values.having("add_span_processor"), "an SDK TracerProvider"),
    Option("exporter", _values.having("export"), "a SpanExporter"),
    Option("meter_provider", _values.having("get_meter"), "a MeterProvider"),
    Option("service_name", _values.text, "a name", "the service that the backend shows"),
    Option("service_per_rank", _values.switch, _SWITCH, "make each rank a service, with its own colour"),
    Option("run_id", _values.text, "a name", "the run's name; attempts under one name are one run"),
    Option("sample_every", _values.whole(1), _COUNT, "export every Nth trace, and slow or failed steps"),
    Option("ranks_per_trace", _values.whole(1), _COUNT, "split a step into traces of this many ranks"),
    Option("clock", _values.one_of("auto", "cuda", "host"), "auto, cuda or host", "what times the spans"),
    Option("stall_timeout", _values.seconds, "seconds above 0, or inf", "report a rank stuck this long"),
    Option("print_summary", _values.switch, _SWITCH, "print a timing table at exit"),
    Option("log_level", _values.log_level, "a logging level such as INFO", "log to stderr at this level"),
)

HOOK_OPTIONS = (
    Option("depth", _values.whole(0), "a whole number from 0", "levels of submodules with their own spans"),
    Option("ops", _values.switch, _SWITCH, "a span for each operator"),
    Option("spans", _values.span_targets, "a list of module:qualname[=name]", "trace these functions"),
    Option("skip", _values.hook_names, f"a list from {', '.join(_values.HOOK_NAMES)}", "leave hooks out"),
)


def settings_from(arguments: Mapping[str, object]) -> Settings:
    return Settings(**_gather(OPTIONS, arguments))


def hook_settings_from(arguments: Mapping[str, object]) -> HookSettings:
    return HookSettings(**_gather(HOOK_OPTIONS, arguments))


def sdk_disabled() -> bool:
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def _gather(options: tuple[Option, ...], arguments: Mapping[str, object]) -> dict[str, Any]:
    """A wrong argument raises. A wrong variable only warns: it must not end a job that has queued."""
    values = {}
    for option in options:
        if arguments.get(option.name) is not None:
            values[option.name] = option.read(arguments[option.name], option.name)
        elif option.help and (text := os.environ.get(option.variable, "").strip()):
            try:
                values[option.name] = option.read(text, option.variable)
            except (TypeError, ValueError) as error:
                warn_once("%s; ignoring it", error)
    return values
