"""Device memory and NVML's readings. On the simulator, NVML is a stand-in too."""

import pytest

import otel_torch
from tests.simcuda import nvml

MIB = 2**20
# Its arguments are the device, and a library to load.
LEAK = """
    import ctypes, json, sys, time, torch, otel_torch

    torch.cuda.set_device(int(sys.argv[1]))
    for library in sys.argv[2:]:
        ctypes.CDLL(library)
    otel_torch.instrument()
    weight, kept = torch.nn.Parameter(torch.ones(4, device="cuda")), []
    optimizer = torch.optim.SGD([weight])
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(50):
        kept.append(torch.empty(4 * 2**20, dtype=torch.uint8, device="cuda"))
        weight.sum().backward()
        time.sleep(0.05)
        optimizer.step()
    print(json.dumps(str(torch.cuda.get_device_properties().uuid)))
"""


def readings(job):
    """The latest of each."""
    return {name: value for span in job.spans.of_kind("rank") for name, value in span.attributes.items()}


def findings(jobs):
    return {each["kind"]: each for each in otel_torch.load(jobs.directory / "traces").report["findings"]}


def test_a_leak_is_found_and_the_gpu_is_read(on_device, jobs):
    job = on_device(LEAK, 0, *([] if on_device.is_real else [nvml.library(jobs.directory)]))
    read, growth = readings(job), findings(jobs)["memory_growth"]["details"]
    assert (growth["memory"], growth["bytes_per_step"]) == ("device", pytest.approx(4 * MIB, rel=0.4))
    assert read["torch.memory.allocated_bytes"] <= read["torch.memory.reserved_bytes"] < growth["limit_bytes"]
    assert read["torch.gpu.uuid"] == f"GPU-{job.result}"
    assert 100 < read["torch.gpu.clock_mhz"] <= read["torch.gpu.max_clock_mhz"] < 5000
    assert 5 < read["torch.gpu.temperature_c"] < 110
    assert 1 < read["torch.gpu.power_w"] < 2000
