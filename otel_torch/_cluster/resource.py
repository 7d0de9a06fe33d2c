"""The OpenTelemetry resource that describes a process."""

from __future__ import annotations

import os
import socket
import sys
from pathlib import Path

from otel_torch._attributes import clean_attributes
from otel_torch._finished import Attributes, Value
from otel_torch._settings import Settings


def describe_process(settings: Settings, instance: str, rank: int, identity: Attributes) -> dict[str, Value]:
    """Our defaults, then the standard variables, then our settings and what the job itself says."""
    from opentelemetry.sdk.resources import OTELResourceDetector
    from opentelemetry.sdk.version import __version__ as sdk_version

    resource = {
        "service.name": _script_name(),
        "service.instance.id": instance,
        "host.name": socket.gethostname(),
        "process.pid": os.getpid(),
        "telemetry.sdk.name": "opentelemetry",
        "telemetry.sdk.language": "python",
        "telemetry.sdk.version": sdk_version,
        "k8s.pod.name": socket.gethostname() if "KUBERNETES_SERVICE_HOST" in os.environ else None,
        **OTELResourceDetector().detect().attributes,
        **identity,
    }
    service = settings.service_name or resource["service.name"]
    resource["service.name"] = f"{service}-rank{rank}" if settings.service_per_rank else service
    return clean_attributes(resource)


def _script_name() -> str:
    main = sys.modules.get("__main__")
    if spec := getattr(main, "__spec__", None):
        return str(spec.name).removesuffix(".__main__").rpartition(".")[2]
    return Path(getattr(main, "__file__", None) or "python").stem
