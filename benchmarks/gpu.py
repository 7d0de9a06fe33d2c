"""What tracing costs on a GPU, beside torch.profiler and a timer that synchronises. It takes about 2 minutes.

The arms take turns within each round, so that a change in the GPU's clock rate affects all alike.
With no GPU, `--quick` runs small models on the simulator, which shows only that this script works.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # a machine that is borrowed for minutes may not have the package installed

import otel_torch  # noqa: E402


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.attention_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, vocabulary, length, width, heads, layers):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*[Block(width, heads) for _ in range(layers)], nn.LayerNorm(width))

    def forward(self, tokens):
        with torch.autocast("cuda", torch.bfloat16):
            logits = self.blocks(self.tokens(tokens) + self.positions) @ self.tokens.weight.T
            return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def launch_bound(quick):
    """Its kernels take less time than their launches, so all of the host's cost shows."""
    layers = [layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(32, 64)


def gpt2_sized(quick):
    """124 million parameters, on 8 sequences of 1,024 tokens. It needs about 12 GB."""
    vocabulary, length, width, heads, layers = (64, 16, 64, 2, 2) if quick else (50_304, 1024, 768, 12, 12)
    return LanguageModel(vocabulary, length, width, heads, layers), torch.randint(vocabulary, (8, length))


class Training:
    def __init__(self, make, quick):
        self.name = make.__name__.replace("_", " ")
        self.model, self.batch = (made.cuda() for made in make(quick))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.step_ms(untraced, 5)
        self.steps = 3 if quick else max(5, round(1000 / self.step_ms(untraced, 10)))  # for about a second

    def step_ms(self, arm, steps):
        with arm() as after_phase:
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(steps):
                self.optimizer.zero_grad()
                loss = self.model(self.batch).mean()
                after_phase()
                loss.backward()
                after_phase()
                self.optimizer.step()
                after_phase()
            torch.cuda.synchronize()
            return (time.perf_counter() - began) * 1e3 / steps


@contextlib.contextmanager
def untraced():
    yield lambda: None


@contextlib.contextmanager
def traced():
    with tempfile.TemporaryDirectory() as directory:
        otel_torch.configure(directory=directory, run_id=Path(directory).name, print_summary=False)
        otel_torch.instrument()
        yield lambda: None
        forward = next(row for row in otel_torch.summary().rows if row.name == "forward")
        assert forward.host_ms is not None, "the steps were not timed on the device"
        otel_torch.uninstrument()
        assert otel_torch.shutdown(30)


@contextlib.contextmanager
def synchronising_timer():
    readings = []

    def read():
        torch.cuda.synchronize()
        readings.append(time.perf_counter())

    yield read


@contextlib.contextmanager
def torch_profiler():
    """Only the recording is counted, and not the processing after it."""
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities):
        yield lambda: None


def measure(quick):
    rounds = 1 if quick else 11
    trainings = [Training(make, quick) for make in (launch_bound, gpt2_sized)]
    times = {training: {} for training in trainings}
    for training in trainings:
        for _ in range(rounds):
            for arm in (untraced, traced, synchronising_timer):
                times[training].setdefault(arm, []).append(training.step_ms(arm, training.steps))
    # Last, because launches can stay slower once the profiler has run.
    for training in trainings:
        steps = min(training.steps, 50)
        times[training][torch_profiler] = [
            training.step_ms(torch_profiler, steps) for _ in range(min(rounds, 3))
        ]

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Python {sys.version.split()[0]}")
    print(f"{'model':14}{'arm':21}{'step ms: median (range)':32}against untraced")
    for training, arms in times.items():
        for arm, samples in arms.items():
            median = statistics.median(samples)
            spread = f"{median:.3f} ({min(samples):.3f} to {max(samples):.3f})"
            change = median / statistics.median(arms[untraced]) - 1
            print(f"{training.name:14}{arm.__name__.replace('_', ' '):21}{spread:32}{change:+.1%}")


def run_on_simulator():
    from tests.simcuda import build

    try:
        environment = {**os.environ, "LD_PRELOAD": str(build.library())}
    except build.Unavailable as reason:
        print(f"There is no GPU, and no simulator: {reason}.")
        return 0
    print("There is no GPU. These figures are the simulator's, and say nothing about a GPU.", flush=True)
    return subprocess.run([sys.executable, __file__, "--quick", "--here"], env=environment).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only show that it runs")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here or torch.cuda.is_available():
        measure(arguments.quick)
    elif arguments.quick:
        sys.exit(run_on_simulator())
    else:
        print("There is no GPU, so there is nothing to measure.")
