"""Time and memory of `otel-torch report` on files of growing size.

    python benchmarks/report_speed.py [--quick] [--ranks N] [--millions N]

The files come from a simulated DDP job with a slow loader on one rank, which each report must find.
A million spans take 0.6 GB of disk.
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from tests.report.otlp import write_lines  # noqa: E402
from tests.report.synthetic import Delay, Job  # noqa: E402

SPANS_IN_A_SHARE = 7
# One for each attempt, named for its steps as a finished file is.
FILES_FOR_A_RANK = 4


def write(folder, ranks, part, steps):
    first = part * steps
    job = Job(ranks, steps, first_step=first, start_s=first * 0.2, attempt=str(part), seed=part)
    job.delays = [Delay("data", 30, [1])]
    for rank, spans in job.spans().items():
        path = folder / f"rank{rank}-{part}.steps-{first}-{first + steps - 1}.jsonl"
        write_lines(path, job.documents(rank, spans))


def repeat(folder, originals, number):
    """As later attempts, with other times and trace ids. That is far quicker than simulating them."""
    for path in originals:
        content = re.sub(rb'"traceId":"..', b'"traceId":"%02x' % number, path.read_bytes())
        content = content.replace(b'Nano":"17900', b'Nano":"179%02d' % number)
        content = content.replace(
            b'attempt","value":{"stringValue":"', b'attempt","value":{"stringValue":"%d-' % number
        )
        (folder / f"{number}-{path.name}").write_bytes(content)


def measure(label, spans, folder, *flags):
    command = [sys.executable, "-m", "otel_torch", "report", folder, "--json", *flags]
    began = time.monotonic()
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL, cwd=ROOT)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode, wall = status, time.monotonic() - began
        output.seek(0)
        findings = json.load(output)["findings"]
    slow = [(finding["ranks"], finding["phase"]) for finding in findings if finding["kind"] == "straggler"]
    assert slow == [([1], "data")], slow
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{label:22} {spans:10,} {wall:8.1f} {cpu:8.1f} {usage.ru_maxrss / 1024:8.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="10,000 spans instead of a million")
    parser.add_argument("--ranks", type=int, default=32)
    parser.add_argument(
        "--millions", type=int, default=1, choices=range(1, 100), metavar="N", help="go on to N million"
    )
    arguments = parser.parse_args()
    total = 10_000 if arguments.quick else 1_000_000
    steps = -(-total // (SPANS_IN_A_SHARE * arguments.ranks * FILES_FOR_A_RANK))
    in_a_part = steps * arguments.ranks * SPANS_IN_A_SHARE

    print(f"{'':22} {'spans':>10} {'wall s':>8} {'CPU s':>8} {'peak MB':>8}")
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        for part in range(FILES_FOR_A_RANK):
            # In another process, since a child's peak memory starts at its parent's.
            writer = multiprocessing.Process(target=write, args=(folder, arguments.ranks, part, steps))
            writer.start()
            writer.join()
            if part != 2:
                measure("report", in_a_part * (part + 1), folder)
        spans = in_a_part * FILES_FOR_A_RANK
        measure("--steps, one quarter", spans, folder, "--steps", f"{steps}:{2 * steps}")
        originals = list(folder.iterdir())
        for number in range(1, arguments.millions):
            repeat(folder, originals, number)
        spans *= arguments.millions
        measure("--html", spans, folder, "--html", folder / "page.html")
        measure("--parquet", spans, folder, "--parquet", folder / "spans.parquet")
        measure("report on the Parquet", spans, folder / "spans.parquet")
        print(f"the Parquet file: {(folder / 'spans.parquet').stat().st_size / 1e6:.1f} MB")
        print(f"the page: {(folder / 'page.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
