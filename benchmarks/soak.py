"""Sends a million spans to each kind of destination, healthy or failing, and watches memory and step time.

    python benchmarks/soak.py [--quick] [--spans N] [SCENARIO ...]

Each scenario runs in a new process, with the receiver in this one. A step is seven spans and a fixed piece of
work that releases the GIL, as torch's operators do; its mean time means something only on a quiet machine.
"delivery" is the CPU time of the threads that encode, write and send, for each span. It fails if the counts
do not add up, if a span is dropped, or if memory grows over the last three quarters of a run.
"""

import argparse
import hashlib
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import otel_torch

SCENARIOS = ("files", "http", "grpc", "down", "hung")
SPANS_IN_A_STEP = 7
PHASES = ("data", "forward", "loss", "backward", "optimizer")
STEPS_IN_A_ROUND = 250
GROWTH_ALLOWED_MB = 10
# Under half an object for each step, and more than the queues differ by on a busy machine.
OBJECTS_ALLOWED = 30_000


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def delivery_cpu_s():
    threads = [t for t in threading.enumerate() if t.name.startswith(("otel-torch-otlp", "otel-torch-files"))]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def train(spans, work_bytes, settings):
    block, before = bytes(work_bytes), resident_mb()
    otel_torch.configure(print_summary=False, **settings)
    memory, objects, step_times = [], [], []
    for _ in range(max(4, round(spans / SPANS_IN_A_STEP / STEPS_IN_A_ROUND))):
        times = []
        for _ in range(STEPS_IN_A_ROUND):
            began = time.perf_counter()
            with otel_torch.step():
                for phase in PHASES:
                    with otel_torch.span(phase):
                        pass
                hashlib.sha512(block)
            times.append(time.perf_counter() - began)
        step_times.append((statistics.median(times), statistics.fmean(times)))
        memory.append(resident_mb() - before)
        objects.append(sys.getallocatedblocks())
    quarter = len(memory) // 4
    otel_torch.flush(1)
    cpu_s, began = delivery_cpu_s(), time.monotonic()
    otel_torch.shutdown()
    return {
        "stats": otel_torch.stats(),
        "exit_s": time.monotonic() - began,
        "median_us": statistics.median(median for median, _ in step_times) * 1e6,
        "mean_us": statistics.fmean(mean for _, mean in step_times) * 1e6,
        "cpu_s": cpu_s,
        # Caches and the allocator settle in the first quarter.
        "early_mb": max(memory[:quarter]),
        "late_mb": max(memory),
        # Resident memory keeps the mark of the longest queue. The fewest objects alive show a leak alone.
        "objects_gained": min(objects[-quarter:]) - min(objects[quarter : 2 * quarter]),
    }


def measure(scenario, arguments):
    from tests.support.otlp_server import HANG, OK, OtlpServer

    class Counting(OtlpServer):
        total = 0

        def receive(self, *request):
            answer = super().receive(*request)
            self.total += self.accepted()
            self.requests.clear()
            return answer

    server = Counting("grpc" if scenario == "grpc" else "http/protobuf")
    server.default = HANG if scenario == "hung" else OK
    settings = {"directory": "traces"} if scenario == "files" else server.settings
    job = json.dumps([arguments.spans, arguments.work_bytes, settings])
    with server, tempfile.TemporaryDirectory() as folder:
        if scenario == "down":
            server.stop()
        command = [sys.executable, Path(__file__).absolute(), "--job", job]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        disk_mb = sum(path.stat().st_size for path in Path(folder).rglob("*.*")) / 1e6
    result = json.loads(done.stdout)
    recorded, (counts,) = result["stats"]["recorded"], result["stats"]["destinations"].values()
    print(
        f"{scenario:8} {recorded:9,} {counts['delivered']:9,} {counts['spooled']:9,} {counts['dropped']:7,} "
        f"{result['median_us']:10.0f} {result['mean_us']:7.0f} "
        f"{result['cpu_s'] / recorded * 1e6:11.2f} {result['exit_s']:6.1f} "
        f"{result['early_mb']:9.1f} {result['late_mb']:9.1f} {disk_mb:7.1f} "
        f"{result['objects_gained']:14,}",
        flush=True,
    )
    counted = counts["delivered"] + counts["spooled"] == recorded
    # The `process` span leaves at exit, after the counts were taken.
    arrived = scenario == "files" or server.total == counts["delivered"] + (scenario in ("http", "grpc"))
    grew = result["late_mb"] - result["early_mb"] > GROWTH_ALLOWED_MB
    leaked = result["objects_gained"] > OBJECTS_ALLOWED
    return counted and arrived and (arguments.quick or not (grew or leaked))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument("--spans", type=int, default=1_000_000)
    parser.add_argument("--work-bytes", type=int, default=60_000, help="hashed in each step")
    parser.add_argument("--quick", action="store_true", help="too few spans to judge memory")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps(train(*arguments.job)))
        return
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    if arguments.quick:
        arguments.spans = 7000
    print(
        "scenario  recorded delivered   spooled dropped  median µs mean µs delivery µs exit s",
        "MB at 1/4 MB at end disk MB objects gained",
    )
    failed = [scenario for scenario in arguments.scenarios or SCENARIOS if not measure(scenario, arguments)]
    if failed:
        sys.exit(f"spans were lost or memory grew: {', '.join(failed)}")


if __name__ == "__main__":
    main()
