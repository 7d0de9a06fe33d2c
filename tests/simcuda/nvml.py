"""Builds the stand-in for NVML."""

import os
import subprocess
from pathlib import Path


def library(directory):
    """A process that loads this first gets it from then on, when it asks for `libnvidia-ml.so.1`."""
    built, source = directory / "libnvidia-ml.so.1", Path(__file__).with_suffix(".c")
    flags = ["-Wall", "-shared", "-fPIC", f"-Wl,-soname,{built.name}"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", built], check=True)
    return built
