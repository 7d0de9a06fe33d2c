"""A span for each collective, send and receive, whoever issues it.

They all pass through torch's dispatcher, also those that DDP, DTensor and compiled graphs make from C++.
"""

from __future__ import annotations

import torch

from otel_torch._config.settings import HookSettings
from otel_torch._hooks.patches import Patches


def install(patches: Patches, settings: HookSettings) -> None:
    if not torch.distributed.is_available():
        return
    from otel_torch._hooks.collectives import channels, fsdp, kernels, nccl_streams, pipelines

    kernels.install(patches, channels.Channels(patches))
    nccl_streams.install(patches)
    fsdp.install(patches)
    pipelines.install(patches)
