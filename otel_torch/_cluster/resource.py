"""The OpenTelemetry resource that describes a process."""

from __future__ import annotations

import os
import socket
import sys
from pathlib import Path

from otel_torch._common import names
from otel_torch._common.attributes import clean_attributes
from otel_torch._common.spans import Attributes, Value
from otel_torch._common.version import __version__
from otel_torch._config.settings import Settings

# Variables that change a job's speed. Any other may hold a secret.
_SPEED_VARIABLES = (
    *("OMP_NUM_THREADS", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "NVIDIA_TF32_OVERRIDE"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS"),
    *("TORCH_DISTRIBUTED_DEBUG", "TORCHDYNAMO_DISABLE"),
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE"),
    *("NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SOCKET_IFNAME"),
)


def describe_process(settings: Settings, instance: str, rank: int, identity: Attributes) -> dict[str, Value]:
    """The standard variables override our defaults. Our settings and the job's identity override both."""
    from opentelemetry.sdk.resources import OTELResourceDetector

    resource = {
        "service.name": _script_name(),
        "service.instance.id": instance,
        "host.name": socket.gethostname(),
        "process.pid": os.getpid(),
        # The specification reserves the name `opentelemetry` for its own SDK.
        "telemetry.sdk.name": "otel_torch",
        "telemetry.sdk.language": "python",
        "telemetry.sdk.version": __version__,
        **_software(),
        "k8s.pod.name": socket.gethostname() if "KUBERNETES_SERVICE_HOST" in os.environ else None,
        **OTELResourceDetector().detect().attributes,
        **identity,
    }
    service = settings.service_name or resource["service.name"]
    resource["service.name"] = f"{service}-rank{rank}" if settings.service_per_rank else service
    return clean_attributes(resource)


def _software() -> dict[str, str | None]:
    """What `compare` shows when it differs between two runs. It imports nothing."""
    version = sys.modules.get("torch.version")
    return {
        "process.runtime.version": "{}.{}.{}".format(*sys.version_info),
        names.TORCH_VERSION: getattr(version, "__version__", None),
        names.CUDA_VERSION: getattr(version, "cuda", None),
        **{f"process.environment_variable.{name}": os.environ.get(name) for name in _SPEED_VARIABLES},
    }


def _script_name() -> str:
    main = sys.modules.get("__main__")
    if spec := getattr(main, "__spec__", None):
        return str(spec.name).removesuffix(".__main__").rpartition(".")[2]
    return Path(getattr(main, "__file__", None) or "python").stem
