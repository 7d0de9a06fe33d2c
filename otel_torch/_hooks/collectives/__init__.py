"""A span for each collective, send and receive, whoever issues it.

They all pass through torch's dispatcher, also those that DDP, DTensor and compiled graphs make from C++.
"""

from __future__ import annotations

import torch

from otel_torch._hooks.patches import Patches
from otel_torch._settings import HookSettings


def install(patches: Patches, settings: HookSettings) -> None:
    if not torch.distributed.is_available():
        return
    from otel_torch._hooks.collectives import channels, fsdp, kernels, pipelines

    kernels.install(patches, channels.Channels(patches))
    fsdp.install(patches)
    pipelines.install(patches)
