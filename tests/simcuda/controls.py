"""What a script that runs on the simulator can set and ask. Times are nanoseconds."""

import ctypes
import functools
import sys
import time

import torch

ILLEGAL_ADDRESS = 700  # cudaErrorIllegalAddress

# PyDLL keeps the GIL, so the controls do not change which thread runs.
_library = ctypes.PyDLL(None)
_library.sim_next_start.restype = ctypes.c_int64
_library.sim_context_creator.restype = ctypes.c_char_p


class State(ctypes.Structure):
    """`State` in src/sim.h."""

    _fields_ = (
        # To set.
        ("kernel_ns", ctypes.c_int64),  # how long an ordinary kernel takes; 10 µs
        ("gemm_ns", ctypes.c_int64),  # a matrix product; 100 µs
        ("collective_ns", ctypes.c_int64),  # an NCCL call, or a group of them; 1 ms
        ("skipped_ns", ctypes.c_int64),  # see `skip`
        ("tick_ns", ctypes.c_int64),  # the resolution of the device's clock; 1 ns
        ("drift_ppm", ctypes.c_double),  # how fast that clock runs; set it before the first event
        ("one_queue", ctypes.c_int64),  # if true, a device takes all its streams' work in one row
        ("context_lock", ctypes.c_int64),  # if true, queries and records wait while any thread is blocked
        ("queue_depth", ctypes.c_int64),  # a stream with so much work pending blocks the next; 1 to 1024
        # To read.
        ("calls", ctypes.c_int64),  # of the runtime API
        ("calls_after_fork", ctypes.c_int64),  # those that failed because the parent had used CUDA
        ("host_syncs", ctypes.c_int64),  # on any thread, whether or not they had to wait
        ("live_events", ctypes.c_int64),
        ("destroyed_events", ctypes.c_int64),
        ("records", ctypes.c_int64),
        ("captured_records", ctypes.c_int64),  # those of timed events, on a stream under capture
        ("last_nccl_stream", ctypes.c_void_p),  # as `Stream.cuda_stream`, but None for the default stream
    )


state = State.in_dll(_library, "sim_state")
_wall_clock_step = 0


def kernel(duration):
    """Queue a kernel on the current stream."""
    torch.cuda.init()  # which any operator would do, but `_sleep` does not
    torch.cuda._sleep(duration)


def hang():
    """Queue a kernel of ten years."""
    kernel(10 * 365 * 86_400 * 10**9)


def break_device(device=0, error=ILLEGAL_ADDRESS):
    """From now on the device's calls fail with a sticky error."""
    _library.sim_break_device(device, error)


def next_start(stream=None):
    """The true monotonic time at which the device would come to work queued now."""
    stream = stream or torch.cuda.current_stream()
    return _library.sim_next_start(ctypes.c_void_p(stream.cuda_stream), stream.device_index)


def contexts():
    """The devices that have a context, each with the call that made it."""
    creators = {device: _library.sim_context_creator(device) for device in range(8)}
    return {device: call.decode() for device, call in creators.items() if call}


def trace(on=True):
    """Print each call to stderr, with its thread and current device."""
    _library.sim_trace(on)


def skip(duration):
    """Let time pass in an instant, as if the process had been stopped while its devices worked on."""
    _take_over_clocks()
    state.skipped_ns += duration


def drain(*streams):
    """Skip to the end of the streams' work, by default the current one's. It counts as no synchronisation."""
    skip(max(0, max(map(next_start, streams or [None])) - time.monotonic_ns()))


def step_wall_clock(change):
    """Set the wall clock forward or back, as an operator or NTP would."""
    global _wall_clock_step
    _take_over_clocks()
    _wall_clock_step += change


@functools.cache
def _take_over_clocks():
    """Make `time.monotonic_ns` and `time.time_ns` follow, also where otel_torch has imported them by name."""
    monotonic_ns, time_ns = time.monotonic_ns, time.time_ns
    ours = [module for name, module in list(sys.modules.items()) if name.startswith("otel_torch")]
    for name, real, shifted in [
        ("monotonic_ns", monotonic_ns, lambda: monotonic_ns() + state.skipped_ns),
        ("time_ns", time_ns, lambda: time_ns() + state.skipped_ns + _wall_clock_step),
    ]:
        for module in [time, *ours]:
            if getattr(module, name, None) is real:
                setattr(module, name, shifted)


def pretend_rocm():
    torch.version.hip = "7.0"
    torch.cuda._HAS_PYNVML = False  # or torch 2.8 takes NVIDIA's management library for AMD's
