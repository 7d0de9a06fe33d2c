"""What tracing costs, beside the stock SDK and other tools.

    python benchmarks/overhead [--quick] [--arms ARM,...] [--processes N] [--baseline DIR] [SECTION...]

Every arm runs in processes of its own, in pairs of rounds: one traced, one not, in alternating order. CPU
time is that of all the process's threads, up to a flush, with a receiver in another process. A figure is a
median with its 95% interval: for a training step, of the processes' own medians, and otherwise of the pairs.
The arm `none` traces nothing, so it shows the noise. `by-hand` is otel-torch without hooks.
The section `budget` is finer: traced and untraced processes take turns every few steps.
With `--baseline`, the arm `baseline` is `instrument()` from another checkout or installation of otel-torch.
torchtel and traceml-ai run only if `make .venv-peers/.installed` has made their environment.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from operator import sub, truediv
from pathlib import Path
from statistics import median

from intervals import Estimate
from receiver import Receiver, free_port

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PEERS = ROOT / ".venv-peers" / "bin"
ARMS = ("none", "otel-torch", "baseline", "by-hand", "sdk", "torch.profiler", "torchtel", "traceml-ai")
EXPORTING = ("otel-torch", "baseline", "by-hand", "sdk", "torchtel")
WORKLOADS = {
    "mlp": "784-512-256-10 MLP, batch 64",
    "lora": "the same with LoRA",
    "ddp": "2-rank DDP, tiny model",
}
SECTIONS = ("budget", "spans", "device", "gil", *WORKLOADS)
# Where its memory happens to lie moves one process's result by several percent of a step.
PROCESSES = 9


class Bench:
    def __init__(self, receiver, directory, quick, processes, baseline):
        self.receiver, self.directory, self.quick, self.baseline = receiver, directory, quick, baseline
        self.processes = 1 if quick else processes

    def run(self, script, *words, arm="", ranks=1, env=None):
        """Run a script of this folder, and return what its first rank measured."""
        result = Path(self.directory, "result.json")
        job = {"words": words, "endpoint": self.receiver.endpoint, "result": str(result), "quick": self.quick}
        job["baseline"] = self.baseline and str(self.baseline.resolve())
        env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("OTEL_")},
            "BENCHMARK_JOB": json.dumps(job),
            "PYTHONPATH": f"{HERE}{os.pathsep}{ROOT}",
            "OMP_NUM_THREADS": "1",
            # Or whether the heap shrinks after each step, which is chance, would swamp what we measure.
            "MALLOC_TRIM_THRESHOLD_": str(2**30),
            "MALLOC_MMAP_THRESHOLD_": str(2**25),
            "GLOO_SOCKET_IFNAME": "lo",
            **(env or {}),
        }
        python = PEERS / "python" if arm in ("torchtel", "traceml-ai") else sys.executable
        launch = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        if arm == "traceml-ai":
            aggregator = ["--aggregator-bind-host=127.0.0.1", f"--aggregator-port={free_port()}"]
            command = [PEERS / "traceml", "run", HERE / script, "--mode=summary", *launch, *aggregator]
        else:
            command = [
                python,
                *(["-m", "torch.distributed.run", *launch] if ranks > 1 else []),
                HERE / script,
            ]
        result.unlink(missing_ok=True)
        done = subprocess.run(command, env=env, cwd=self.directory, capture_output=True, text=True)
        if done.returncode or not result.exists():
            sys.exit(f"{script} {' '.join(words)} failed:\n{done.stdout}{done.stderr}")
        return json.loads(result.read_text())

    def budget(self):
        sets = [measured for _ in range(self.processes) for measured in self.run("budget.py")]
        print(f"\n{WORKLOADS['mlp']}: CPU added, in {len(sets)} sets of processes that take turns")
        print(f"  untraced     {Estimate([measured['step'] for measured in sets]):.0f} µs a step")
        for arm, parts in sets[0]["added"].items():
            added = [measured["added"][arm] for measured in sets]
            total = Estimate([sum(shares.values()) for shares in added])
            each = (f" {part} {Estimate([shares[part] for shares in added]):.2%}" for part in parts)
            print(f"  {arm:<12} all {total:.2%}", *each, flush=True)

    def spans(self):
        measured = self.run("spans.py")
        print("\nOne span, µs of CPU")
        for shape, where in itertools.product(("nested", "no parent"), ("calling thread", "all threads")):
            sdk = measured[f"sdk, {shape}, {where}"]
            print(f"  {shape}, {where}: SDK {Estimate(sdk):.1f}")
            for arm in ("otel-torch", "baseline")[: 1 + bool(self.baseline)]:
                ours = measured[f"{arm}, {shape}, {where}"]
                print(f"    {arm:<12} {Estimate(ours):.2f}  SDK / this {Estimate.of_ratio(sdk, ours):.1f}")
        off, bare = measured["off"], measured["bare"]
        print(f"  tracing off      decorated {Estimate(off):.3f}  bare wrapper {Estimate(bare):.3f}", end="")
        print(f"  ratio {Estimate.of_ratio(off, bare):.2f}")

    def device(self):
        sys.path.insert(0, str(ROOT))
        from tests.simcuda import build

        try:
            measured = self.run("device.py", env={"LD_PRELOAD": str(build.library())})
        except build.Unavailable as reason:
            print(f"\nNo CUDA simulator: {reason}")
            return
        print("\nOne span on the CUDA simulator, which is not a GPU: µs of CPU")
        for where in ("calling thread", "all threads"):
            device, host = measured[f"device, {where}"], measured[f"host, {where}"]
            print(
                f"  {where:<16} device-timed {Estimate(device):.2f}  host-timed {Estimate(host):.2f}", end=""
            )
            print(f"  ratio {Estimate.of_ratio(device, host):.2f}")
        print("Wall time of a simulated step in which host and device each work for 4 ms, against no timer")
        for timer in ("otel-torch", "synchronising timer"):
            print(f"  {timer:<20} {Estimate.of_ratio(measured[timer], measured['no timer']):.3f}")

    def gil(self):
        print("\nThe training thread's waits for the GIL at 400 steps a second, ms")
        for arm in ("none", "otel-torch", "sdk"):
            waits = self.run("gil.py", arm)
            print(f"  {arm:<16}", *(f" {label} {ms:.2f}" for label, ms in waits.items()))

    def training(self, workload, arms):
        print(f"\n{WORKLOADS[workload]}: CPU of all threads, for each step and rank")
        measured = {arm: [] for arm in arms}
        # The arms take turns, so that a slow spell of the machine falls on all alike.
        for arm in [*arms] * self.processes:
            before = self.receiver.requests()
            ranks = 2 if workload == "ddp" else 1
            measured[arm].append(self.run("training.py", workload, arm, arm=arm, ranks=ranks))
            if arm in EXPORTING and self.receiver.requests() == before:
                sys.exit(f"{arm} exported nothing")
        for arm, runs in measured.items():
            untraced = median(step for run in runs for step in run["off"])
            added = Estimate([median(map(sub, run["on"], run["off"])) for run in runs])
            ratio = Estimate([median(map(truediv, run["on"], run["off"])) for run in runs])
            resident = median(run["resident_mb"] for run in runs)
            print(f"  {arm:<16} untraced {untraced:6.0f} µs  added {added:.0f} µs", end="")
            print(f"  ratio {ratio:.3f}  resident {resident:+.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a few short rounds, to show that it runs")
    parser.add_argument("--arms", type=lambda text: text.split(","), help=f"of {', '.join(ARMS)}")
    parser.add_argument("--processes", type=int, default=PROCESSES, help="for each arm of a training step")
    parser.add_argument("--baseline", type=Path, help="the folder that holds another version's otel_torch")
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    arguments = parser.parse_args()
    arms = arguments.arms or (ARMS if PEERS.exists() else ARMS[:-2])
    arms = [arm for arm in arms if arguments.baseline or arm != "baseline"]
    if unknown := {*arguments.sections, *arms} - {*SECTIONS, *ARMS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    with Receiver() as receiver, tempfile.TemporaryDirectory() as directory:
        bench = Bench(receiver, directory, arguments.quick, arguments.processes, arguments.baseline)
        for section in arguments.sections or SECTIONS:
            bench.training(section, arms) if section in WORKLOADS else getattr(bench, section)()


main()
