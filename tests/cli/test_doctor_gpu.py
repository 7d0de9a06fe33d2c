"""The ways in which `doctor --gpu` fails. tests/gpu has the run in which all is well."""

import pytest

from tests import simcuda

pytestmark = pytest.mark.simulator

DOCTOR = """
    import sys
    from otel_torch._cli import doctor_gpu
    from otel_torch._cli.main import main

    doctor_gpu.TIMEOUT_S = float(sys.argv[1])
    sys.exit(main(["doctor", "--gpu"]))
"""


def test_a_machine_with_no_gpu_is_told_so(jobs):
    env = {**simcuda.preload(), "SIMCUDA_DEVICES": 0, "CUDA_VISIBLE_DEVICES": ""}
    output = jobs.run(DOCTOR, 55, env=env, expect=1).stdout
    assert "- device: torch sees no CUDA device" in output
    assert "CUDA_VISIBLE_DEVICES" in output


def test_checks_that_do_not_finish_are_ended(jobs):
    assert "did not finish" in jobs.run(DOCTOR, 0.01, env=simcuda.preload(), expect=1).stdout


def test_wrong_times_and_a_broken_device_fail_their_checks(jobs):
    script = """
        import json, torch
        from otel_torch._cli import gpu_checks
        from tests.simcuda import controls, profiler

        def verdicts(check):
            gpu_checks.CHECKS = [check]
            return [result.passed for result in gpu_checks.run_checks() if result.passed is not None]

        profiler.install(stretch=1.05)
        seen = [verdicts(gpu_checks.against_the_profiler)]
        controls.state.drift_ppm = 100_000
        seen.append(verdicts(gpu_checks.against_the_wall_clock))
        torch.cuda.synchronize = controls.break_device
        seen.append(verdicts(gpu_checks.without_waiting))
        print(json.dumps(seen))
    """
    # The shortest kernel is within the fixed part of the tolerance.
    assert jobs.run(script, env=simcuda.preload()).result == [[True, False, False], [False], [False]]
