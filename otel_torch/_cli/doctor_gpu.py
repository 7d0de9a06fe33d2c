"""`otel-torch doctor --gpu`: checks device time on this machine's GPU.

The checks run in a process of their own. It has none of the user's tracing settings, and if it hangs or
crashes, the results so far are still shown.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys

from otel_torch._common.faults import logger

TIMEOUT_S = 55.0
_VERDICTS = {True: "ok      ", False: "FAILED  ", None: ""}
_ERROR_LINES = 5


def cuda_variables() -> dict[str, str]:
    prefixes = ("CUDA_", "PYTORCH_CUDA_", "PYTORCH_ALLOC_")
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(prefixes)}


def check_gpu() -> list[tuple[str, str]]:
    """A row for each result. Each failure is also logged as a warning."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    command = [sys.executable, "-m", "otel_torch._cli.gpu_checks"]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired as timeout:
        output = timeout.stdout or b""
        logger.warning("the checks did not finish in %.0f s; the device may be hung or busy", TIMEOUT_S)
    else:
        output = done.stdout
        if done.returncode:
            last_words = "\n".join(done.stderr.decode(errors="replace").splitlines()[-_ERROR_LINES:])
            logger.warning("the checks ended with exit code %d:\n%s", done.returncode, last_words)
    rows = []
    # CUDA's libraries may print too.
    for name, text, passed in (json.loads(line) for line in output.splitlines() if line.startswith(b'["')):
        rows.append((name, _VERDICTS[passed] + text))
        if passed is False:
            logger.warning("%s: %s", name, text)
    return rows
