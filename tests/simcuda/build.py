"""Builds the simulator once for each version of its source. Run as a module, it prints the path."""

import functools
import hashlib
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("src")
# Structures such as cudaDeviceProp, and the names of some calls, change between major versions.
CUDA_MAJORS = (12, 13)
FLAGS = [
    "-O2",
    "-Wall",
    "-shared",
    "-fPIC",
    "-pthread",
    "-ftls-model=initial-exec",
    "-Wl,-soname,libcuda.so.1",
]


class Unavailable(Exception):
    """This machine or this build of torch cannot run the simulator."""


@functools.cache
def library():
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")
    headers = _headers()
    inputs = [*sorted(SOURCE.iterdir()), headers / "cuda_runtime_api.h", Path(__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-torch"
    built = cache / f"libsimcuda-{digest}.so"
    if not built.exists():
        compiler = shutil.which(os.environ.get("CC", "cc"))
        if not compiler:
            raise Unavailable("it needs a C compiler")
        cache.mkdir(parents=True, exist_ok=True)
        # Renamed into place, as several test processes may build at once.
        partial = built.with_suffix(f".{os.getpid()}")
        subprocess.run(
            [compiler, *FLAGS, "-isystem", headers, *SOURCE.glob("*.c"), "-o", partial], check=True
        )
        partial.replace(built)
    return built


def _headers():
    """The CUDA headers that are installed with torch, in Triton. Found without importing either."""
    cuda = runpy.run_path(str(_package("torch") / "version.py"))["cuda"]
    if not cuda:
        raise Unavailable("this torch is no CUDA build")
    major = int(cuda.split(".")[0])
    if major not in CUDA_MAJORS:
        raise Unavailable(f"it models CUDA {CUDA_MAJORS}, and this torch is built for {cuda}")
    triton = _package("triton")
    for headers in (triton / "backends/nvidia/include", triton.parent / f"nvidia/cu{major}/include"):
        api = headers / "cuda_runtime_api.h"
        fits = api.exists() and re.search(rf"define CUDART_VERSION +{major}\d\d\d", api.read_text())
        if fits and (headers / "crt").is_dir():
            return headers
    raise Unavailable(f"it needs CUDA {major}'s headers: install nvidia-cuda-crt")


def _package(name):
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise Unavailable(f"{name} is not installed")
    return Path(spec.origin).parent


if __name__ == "__main__":
    print(library())
