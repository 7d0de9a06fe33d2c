"""What the suite's scripts need that differs between a real GPU and the simulator."""

import ctypes

import torch

SIMULATED = hasattr(ctypes.CDLL(None), "sim_state")
# A GPU under load runs at up to 2 GHz. The simulator runs at 1 GHz.
_CYCLES_PER_S = 10**9 if SIMULATED else 2 * 10**9


def occupy(seconds):
    """Keep the current stream busy for at least about this long."""
    torch.cuda.init()
    torch.cuda._sleep(int(seconds * _CYCLES_PER_S))


def run_ahead():
    """Hold the device back, so that it never waits for the host in what follows. Call `catch_up` later."""
    occupy(30 if SIMULATED else 2)


def catch_up():
    if SIMULATED:
        from tests.simcuda import controls

        controls.drain()
    torch.cuda.synchronize()


def event():
    made = torch.cuda.Event(enable_timing=True)
    made.record()
    return made


def provide_profiler():
    if SIMULATED:
        from tests.simcuda import profiler

        profiler.install()
