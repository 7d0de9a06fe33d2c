"""Where a loop is, as a few numbers in memory that may be a file's, so that they outlive SIGKILL."""

from __future__ import annotations

from collections import defaultdict

from otel_torch._common.status_file import PHASES, SLOT_BYTES

PHASE_CODES = defaultdict(int, {name: code for code, name in enumerate(PHASES)})
# Loops that nobody follows write here, which spares the others a test.
UNFOLLOWED = memoryview(bytearray(SLOT_BYTES)).cast("q")
