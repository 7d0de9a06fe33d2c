"""What the driver asked this process to measure, and where the answer goes."""

import json
import os
from pathlib import Path

_job = json.loads(os.environ["BENCHMARK_JOB"])
WORDS, ENDPOINT, QUICK = _job["words"], _job["endpoint"], _job["quick"]
BASELINE = _job["baseline"]


def answer(measured):
    if os.environ.get("RANK", "0") == "0":
        Path(_job["result"]).write_text(json.dumps(measured))
