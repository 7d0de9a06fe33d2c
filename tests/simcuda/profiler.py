"""Stands in for CUPTI, which cannot run here: torch.profiler's events gain each `_sleep`'s true times."""

import torch
from torch.autograd.profiler_util import FunctionEvent

from tests.simcuda import controls


def install(stretch=1.0):
    """`stretch` multiplies the durations, to make a profiler that disagrees with the device."""
    sleep, events, kernels = torch.cuda._sleep, torch.profiler.profile.events, []

    def noted_sleep(cycles):
        sleep(cycles)
        if torch.autograd.profiler._is_profiler_enabled:
            end = controls.next_start()
            name = "at::cuda::(anonymous namespace)::spin_kernel(long)"
            kernels.append(FunctionEvent(0, name, 0, (end - cycles * stretch) / 1e3, end / 1e3))

    torch.cuda._sleep = noted_sleep
    torch.profiler.profile.events = lambda profile: [*events(profile), *kernels]
