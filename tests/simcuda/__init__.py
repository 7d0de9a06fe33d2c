"""A stand-in for the CUDA runtime, on which the real CUDA build of torch runs. See README.md."""


def preload():
    """The environment that puts a job on the simulator. Skips the calling test if that cannot be built."""
    # Imported here, so that a script which only wants `controls` loads neither.
    import pytest

    from tests.simcuda import build

    try:
        return {"LD_PRELOAD": str(build.library())}
    except build.Unavailable as reason:
        pytest.skip(f"no CUDA simulator: {reason}")
