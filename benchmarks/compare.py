"""How often `otel-torch compare` is wrong between equal runs, and how often it catches a 5% regression.

    python benchmarks/compare.py [--quick] [--real N]

The first part gives the command's statistics made-up step times, under several kinds of noise. The second
runs real jobs on this machine, N times as they are and N times with 5% more work, and compares every pair.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from otel_torch._report.analysis.comparison import compare
from otel_torch._report.analysis.intervals import batch_mean, change_between
from otel_torch._report.analysis.report import analyse
from otel_torch._report.readers.source import Request, read

REGRESSION = 1.05
JOB = """
import sys, time, torch, otel_torch
directory, kind, steps, scale = sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])
torch.set_num_threads(1)
otel_torch.configure(directory=directory, print_summary=False)
otel_torch.instrument()
model, matrix = torch.nn.Linear(8, 1), torch.ones(200, 200)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(steps):
    loss = model(torch.ones(8)).sum()
    if kind == "waits":
        time.sleep(0.04 * scale)
    else:
        for _ in range(round(100 * scale)):
            matrix @ matrix
    loss.backward()
    optimizer.step()
"""


class Noise(NamedTuple):
    """Standard deviations, as shares of a step."""

    steps: int
    independent: float
    drift: float  # a first-order autoregressive process
    correlation: float  # of the drift, from one step to the next
    hiccups: float  # the share of steps with a Pareto delay, typically a quarter of a step
    between_runs: float

    def times(self, random):
        kernel = self.correlation ** np.arange(400) * (1 - self.correlation**2) ** 0.5
        drift = self.drift * np.convolve(random.normal(size=self.steps + 399), kernel, "valid")
        level = drift + random.normal(0, self.independent, self.steps) + random.normal(0, self.between_runs)
        delays = (random.random(self.steps) < self.hiccups) * random.pareto(1.7, self.steps) / 2
        return 1e8 * np.exp(level) * (1 + delays)


NOISES = (
    Noise(50, 0.02, 0, 0, 0, 0.003),
    Noise(300, 0.05, 0, 0, 0, 0.005),
    Noise(500, 0.03, 0.02, 0.9, 0.01, 0.003),
    Noise(1000, 0.03, 0.02, 0.9, 0.01, 0.005),
    Noise(100, 0.02, 0.03, 0.9, 0.01, 0.005),
    Noise(1000, 0.03, 0.02, 0.9, 0.01, 0.02),
)


def differs(change):
    return change.low > 0 or change.high < 0


def made_up(pairs):
    random = np.random.default_rng(0)
    print(*(f"{name:>12}" for name in (*Noise._fields, "false alarms", "caught")))
    for noise in NOISES:
        weights = np.ones(noise.steps)
        changes = [
            change_between(*(batch_mean(noise.times(random), weights) for _ in "ab")) for _ in range(pairs)
        ]
        alarms = np.mean([differs(each) for each in changes])
        caught = np.mean([each.scaled(REGRESSION).low > 0 for each in changes])
        print(*(f"{value:12}" for value in noise), f"{alarms:12.1%} {caught:12.1%}", flush=True)


def real_run(kind, steps, scale):
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(
            [sys.executable, "-c", JOB, *map(str, (Path(directory), kind, steps, scale))], check=True
        )
        return analyse(read(Request(directory), lambda _: None, print).table)


def real(kind, count, steps):
    equal, slower = zip(
        *([real_run(kind, steps, scale) for scale in (1, REGRESSION)] for _ in range(count)), strict=True
    )
    pairs = [pair for runs in (equal, slower) for pair in itertools.combinations(runs, 2)]
    alarms = [differs(compare(*pair).step.change) for pair in pairs]
    caught = [compare(*pair).step.change.low > 0 for pair in itertools.product(equal, slower)]
    means = [compare(run, run).step.a for run in equal]
    print(
        f"a real job that {kind}, {steps} steps: {sum(alarms)} false alarms in {len(alarms)} pairs, "
        f"{sum(caught)} of {len(caught)} regressions caught; "
        f"equal runs differ by {np.std(means) / np.mean(means):.1%}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="few pairs, and one short real pair")
    parser.add_argument("--real", type=int, default=6, metavar="N")
    arguments = parser.parse_args()
    made_up(20 if arguments.quick else 4000)
    for kind in ("waits", "computes")[: 1 if arguments.quick else 2]:
        real(kind, *((1, 10) if arguments.quick else (arguments.real, 200)))


if __name__ == "__main__":
    main()
