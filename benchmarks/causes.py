"""How often a finding names the right line of code, and what recording causes costs.

    python benchmarks/causes.py [--quick]

Two real gloo ranks run a generated script. Each of its lines does a little real work: Python, a call that
keeps the GIL, or one that lets go of it. In each trial one line, chosen at random, does far more on one rank.
"""

import gzip
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import otel_torch
from tests.support.processes import Jobs

# Each takes very roughly a millisecond for n = 1000.
WORK = {
    "Python": "for i in range(25 * n): total = i * i",
    "comprehension": "values = [str(i) for i in range(12 * n)]",
    "json": "text = json.dumps(NUMBERS * (n // 5))",
    "zlib": "packed = zlib.compress(NOISE[: 30 * n])",
    "numpy": "ordered = np.sort(ARRAY[: 15 * n], kind='stable')",
    "torch": "ordered = TENSOR[: 15 * n].sort()",
    "sleep": "time.sleep(n / 1e6)",
}
PLACES = ("decode", "augment", "attend", "clip", "update", "log_metrics")
LITTLE, MUCH, STEPS = 20, 50_000, 30

FUNCTIONS = """\
import json, os, sys, threading, time, zlib
import numpy as np, torch, torch.distributed as dist
import otel_torch

NUMBERS, NOISE, ARRAY, TENSOR = [*range(60)], os.urandom(2**21), np.random.rand(2**20), torch.rand(2**20)
more = {}
"""
TRAINING = f"""
class Data(torch.utils.data.Dataset):
    def __getitem__(self, index):
        decode()
        augment()
        return torch.ones(8, 64)

class Model(torch.nn.Linear):
    def forward(self, batch):
        attend()
        output = super().forward(batch)
        output.register_hook(lambda _: clip())
        return output

class Optimizer(torch.optim.SGD):
    def step(self):
        update()

def train(run, steps, workers=0, device_seconds=0):
    otel_torch.configure(directory="traces", run_id=run, print_summary=False)
    otel_torch.instrument()
    model = torch.nn.parallel.DistributedDataParallel(Model(64, 64))
    optimizer = Optimizer(model.parameters())
    for batch in torch.utils.data.DataLoader(Data(), sampler=range(steps), num_workers=workers):
        model(batch).sum().backward()
        time.sleep(device_seconds)
        optimizer.step()
        log_metrics()

def monitors_cpu_s():
    ours = [t for t in threading.enumerate() if t.name in ("otel-torch-sampler", "otel-torch-readings")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in ours)

dist.init_process_group("gloo")
trials, step_seconds, seconds = json.loads(sys.argv[1])
for number, (line, rank, workers) in enumerate(trials):
    more = {{line: {MUCH}}} if rank == dist.get_rank() else {{}}
    train(f"trial{{number}}", {STEPS}, workers)
more, shares = {{}}, []
for step in step_seconds:
    began = time.monotonic()
    train(f"cost{{step}}", max(3, int(seconds / step)), device_seconds=step)
    shares.append(monitors_cpu_s() / (time.monotonic() - began))
otel_torch.shutdown(60)
dist.destroy_process_group()
print(json.dumps(shares))
"""
CAUSES = ("torch.stacks", "torch.loss", "torch.memory.", "torch.cpu.", "torch.gpu.", "torch.loader.", "code.")


def generate(choose):
    """The script, and by line number each line's function and kind of work."""
    lines, sites = FUNCTIONS.splitlines(), {}
    for place in PLACES:
        lines.append(f"def {place}():")
        for kind in choose.sample(list(WORK), len(WORK)):
            sites[len(lines) + 2] = place, kind
            lines += [f"    n = more.get({len(lines) + 2}, {LITTLE})", f"    {WORK[kind]}"]
    return "\n".join(lines) + TRAINING, sites


def added_bytes(folder):
    """As a share of the files' JSON without the attributes that causes add."""

    def without(holder):
        kept = [each for each in holder.get("attributes", ()) if not each["key"].startswith(CAUSES)]
        return {**holder, "attributes": kept} if "attributes" in holder else holder

    sizes = Counter()
    for path in folder.glob("*.jsonl*"):
        for line in (gzip.open if path.suffix == ".gz" else open)(path, "rb"):
            for hook in (None, without):
                sizes[hook] += len(json.dumps(json.loads(line, object_hook=hook), separators=(",", ":")))
    return sizes[None] / sizes[without] - 1


def main(count, step_seconds, seconds):
    choose = random.Random(1)
    script, sites = generate(choose)
    trials = [(choose.choice(list(sites)), choose.randrange(2), choose.randrange(2)) for _ in range(count)]
    with tempfile.TemporaryDirectory() as directory:
        jobs, traces = Jobs(Path(directory)), Path(directory) / "traces"
        try:
            ranks = jobs.start_ranks(2, script, json.dumps([trials, step_seconds, seconds]))
            shares, _ = [rank.wait(timeout=3600).result for rank in ranks]
        finally:
            jobs.close()
        right = 0
        for number, (line, rank, workers) in enumerate(trials):
            findings = otel_torch.load(traces, run=f"trial{number}").report["findings"]
            blamed = [f["code"] for f in findings if f["kind"] == "straggler" and f["ranks"] == [rank]]
            named = blamed[0][0]["line"] if blamed and blamed[0] else None
            right += named == line
            if named != line:
                said = f"named line {named}" if blamed else "found no straggler"
                print(f"missed {sites[line]} at line {line}, with {workers} loader workers: {said}")
        print(f"The first line of code was right in {right} of {count} trials.")
        for step, share in zip(step_seconds, shares, strict=True):
            print(
                f"With steps of {step * 1000:g} ms, sampling and readings take {share:.2%} of a core, "
                f"and causes add {added_bytes(traces / f'cost{step}'):.0%} to the bytes."
            )


if __name__ == "__main__":
    main(2, [0.1], 1) if "--quick" in sys.argv else main(60, [0.01, 0.1, 1], 20)
