"""The CPU time that exporting costs, from `submit` to the socket or the file, on all of our threads.

    python benchmarks/export.py [--quick]

Spans are made beforehand, and submitted as the pipeline would submit half a second of them. The receiver is
another process. Each figure is the median of the rounds.
"""

from __future__ import annotations

import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent), str(HERE / "overhead")]

from receiver import Receiver  # noqa: E402

from otel_torch._common.spans import Batch, Stream  # noqa: E402
from otel_torch._config.settings import settings_from  # noqa: E402
from otel_torch._export.fanout import ExportFanout  # noqa: E402
from tests.export.batches import SOURCE, span, step, within  # noqa: E402

ROUNDS = 2 if "--quick" in sys.argv else 25
PAUSE_S = 0.04


def steps(count, **fields):
    batches = [step(number) for number in range(count)]
    for batch in batches:
        batch.spans = [span(parent_id=1, **fields) for _ in range(8)]
    return batches


def workloads():
    now = time.monotonic_ns()
    on_device = {"stream": Stream("cuda:0", 0), "host_start": now - 900_000, "host_end": now - 600_000}
    return {
        "150 steps of 8 spans": steps(150),
        "the same, timed on a device": steps(150, **on_device),
        "1,200 spans with no parent": [Batch(SOURCE, 2**100 + n, [span()], 0) for n in range(1200)],
        "1 step of 8 spans": steps(1),
    }


def microseconds_per_span(batches, **destination):
    fanout, costs = ExportFanout(settings_from(destination)), []
    for _ in range(ROUNDS):
        before = time.process_time()
        fanout.submit(batches)
        time.sleep(PAUSE_S)
        costs.append(time.process_time() - before)
    assert fanout.shutdown(within())
    return statistics.median(costs) * 1e6 / sum(len(batch.spans) for batch in batches)


def receive(connection):
    with Receiver() as receiver:
        connection.send(receiver.endpoint)
        connection.recv()


def main():
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=receive, args=[theirs], daemon=True).start()
    endpoint = ours.recv()
    print(f"{'µs of CPU for each span':30}{'OTLP/HTTP':>10}{'files':>10}")
    with tempfile.TemporaryDirectory() as directory:
        for name, batches in workloads().items():
            by_otlp = microseconds_per_span(batches, endpoint=endpoint)
            to_files = microseconds_per_span(batches, directory=directory)
            print(f"{name:30}{by_otlp:10.2f}{to_files:10.2f}")


if __name__ == "__main__":
    main()
