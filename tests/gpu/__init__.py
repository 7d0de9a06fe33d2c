"""Checks device time on a real GPU with `make test-gpu`, and on the simulator with `make test`.

It is sized for five minutes, and needs no network or compiler. The simulator computes no values, and has a
stand-in for the profiler.

On a machine with no network, otel-torch need not be installed. That machine needs torch, numpy, pytest,
pytest-timeout, hypothesis, grpcio and requests. Fetch the rest elsewhere, for its Python:

    python -m pip download --no-deps --only-binary=:all: --python-version 3.12 \\
        --platform manylinux2014_x86_64 -d wheels opentelemetry-api opentelemetry-sdk opentelemetry-proto \\
        opentelemetry-semantic-conventions googleapis-common-protos protobuf msgspec pyarrow rich \\
        markdown-it-py mdurl pygments nvidia-ml-py

Take `wheels/` along, and in the checkout run:

    python -m pip install --no-index --no-deps --target /tmp/site wheels/*.whl
    export PYTHONPATH=/tmp/site
    python -m pytest -m gpu -rP     # -rP also shows the output of doctor --gpu
    python benchmarks/gpu.py
"""
