"""Settings from arguments and `OTEL_TORCH_*` variables, checked and frozen.

These override the standard `OTEL_*` variables, which are read where they apply.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otel_torch._common.faults import warn_once
from otel_torch._config import parsers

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
    metrics_endpoint: str | None = None
    service_name: str | None = None
    service_per_rank: bool = False
    run_id: str | None = None
    sample_every: int = 1
    ranks_per_trace: int = 32
    clock: str = "auto"
    stall_timeout: float = 120.0
    stack_hz: float = 20.0
    print_summary: bool = True
    log_level: int | None = None
    # Where files go if no directory is named. Fixed now, because the script may change directory later.
    default_directory: Path = dataclasses.field(default_factory=lambda: Path("traces").absolute())


@dataclass(frozen=True)
class HookSettings:
    depth: int = 0
    ops: bool = False
    spans: tuple[parsers.SpanTarget, ...] = ()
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
            given = "" if self.secret else f", not {parsers.without_credentials(repr(value))}"
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{label} accepts {self.accepts}{given}") from None

    def from_variable(self, variable: str) -> Any:
        """None if it is not set. A wrong one only warns: it must not end a job that waited in a queue."""
        if text := os.environ.get(variable, "").strip():
            try:
                return self.read(text, variable)
            except (TypeError, ValueError) as error:
                warn_once("%s; ignoring it", error)
        return None


_ENDPOINT = "host:port or an http(s) URL"
_SWITCH = "true or false"
_COUNT = "a whole number from 1"
_DURATION = "seconds above 0, a time such as 5m, or inf"

OPTIONS = (
    Option("endpoint", parsers.endpoint, _ENDPOINT, "send spans here by OTLP"),
    Option("protocol", parsers.protocol, "http/protobuf or grpc", "the OTLP protocol"),
    Option("headers", parsers.headers, "a mapping, or name=value,name=value", "OTLP headers", secret=True),
    Option("directory", parsers.directory, "a path", "write OTLP JSON Lines files here"),
    Option("max_disk", parsers.size, "a size such as 500MB or 5GiB", "bound on a run's files and spool"),
    Option("tracer_provider", parsers.having("add_span_processor"), "an SDK TracerProvider"),
    Option("exporter", parsers.having("export"), "a SpanExporter"),
    Option("meter_provider", parsers.having("get_meter"), "a MeterProvider"),
    Option("metrics_endpoint", parsers.endpoint, _ENDPOINT, "send metrics here by OTLP"),
    Option("service_name", parsers.text, "a name", "the service that the backend shows"),
    Option("service_per_rank", parsers.switch, _SWITCH, "make each rank a service, with its own colour"),
    Option("run_id", parsers.text, "a name", "the run's name; attempts under one name are one run"),
    Option("sample_every", parsers.whole(1), _COUNT, "export every Nth trace, and slow or failed steps"),
    Option("ranks_per_trace", parsers.whole(1), _COUNT, "split a step into traces of this many ranks"),
    Option("clock", parsers.one_of("auto", "cuda", "host"), "auto, cuda or host", "what times the spans"),
    Option("stall_timeout", parsers.seconds, _DURATION, "report a rank stuck this long"),
    Option("stack_hz", parsers.rate, "a number from 0 to 1000", "stack samples a second; 0 for none"),
    Option("print_summary", parsers.switch, _SWITCH, "print a timing table at exit"),
    Option("log_level", parsers.log_level, "a logging level such as INFO", "log to stderr at this level"),
)

HOOK_OPTIONS = (
    Option("depth", parsers.whole(0), "a whole number from 0", "levels of submodules with their own spans"),
    Option("ops", parsers.switch, _SWITCH, "a span for each operator"),
    Option("spans", parsers.span_targets, "a list of module:qualname[=name]", "trace these functions"),
    Option("skip", parsers.hook_names, f"a list from {', '.join(parsers.HOOK_NAMES)}", "leave hooks out"),
)

# For `otel-torch watch`. Other users of a machine can read a command line, but not this.
WEBHOOK_VARIABLE = "OTEL_TORCH_WEBHOOK"

# An earlier release read these. They are accepted, and do nothing.
RETIRED_VARIABLES = ("OTEL_TORCH_COMPILED",)


def settings_from(arguments: Mapping[str, object]) -> Settings:
    return Settings(**_gather(OPTIONS, arguments))


def hook_settings_from(arguments: Mapping[str, object]) -> HookSettings:
    return HookSettings(**_gather(HOOK_OPTIONS, arguments))


def sdk_disabled() -> bool:
    """The specification says that any value but `true` means false, and that a wrong one gets a warning."""
    value = os.environ.get("OTEL_SDK_DISABLED", "").strip()
    if value.lower() not in ("", "true", "false"):
        warn_once("OTEL_SDK_DISABLED accepts true or false, not %r; ignoring it, so tracing stays on", value)
    return value.lower() == "true"


def _gather(options: tuple[Option, ...], arguments: Mapping[str, object]) -> dict[str, Any]:
    """A wrong argument raises, and a wrong variable only warns."""
    values = {}
    for option in options:
        if arguments.get(option.name) is not None:
            values[option.name] = option.read(arguments[option.name], option.name)
        elif option.help and (value := option.from_variable(option.variable)) is not None:
            values[option.name] = value
    return values
