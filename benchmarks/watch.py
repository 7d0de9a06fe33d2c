"""How soon `otel-torch watch` announces a fault, how often it is wrong, and what a large job costs it.

    python benchmarks/watch.py [--quick] [--healthy-steps N] [--seed N]

Simulated jobs are written to files bit by bit, and looked at every two seconds of their own time.
A hang and a crash are timed with the real command, beside a real job of two ranks.
"""

import argparse
import contextlib
import random
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.scorecard import OVERLAP, PHASES, job_for
from tests.report.live.playback import LOOK_EVERY_S, Playback, Watching
from tests.report.synthetic import Delay, Job
from tests.support.processes import Jobs, wait_until

STEPS_IN_A_JOB = 5000
STALL_TIMEOUT_S = 5
JOB = f"""
    import os, time, torch, torch.distributed as dist, otel_torch
    otel_torch.configure(directory="traces", stall_timeout={STALL_TIMEOUT_S})
    otel_torch.instrument()
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    while True:
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        time.sleep(0.1)
        while dist.get_rank() == 1 and os.path.exists("hang"):
            time.sleep(0.1)
"""


def watched(job):
    with tempfile.TemporaryDirectory() as directory:
        playback = Playback(job, Path(directory))
        return playback, Watching(directory).play(playback)


def stoppages():
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(Jobs(Path(directory))) as jobs:
        watch, hang = jobs.start_command("otel-torch", "watch", "traces"), jobs.directory / "hang"
        ranks = jobs.start_ranks(2, JOB, fresh=True)

        def seconds_until(words):
            began = time.monotonic()
            wait_until(lambda: words in watch.stdout)
            return time.monotonic() - began

        seconds_until("is running")
        hang.touch()
        print(f"a hang: {seconds_until('found hang') - STALL_TIMEOUT_S:.1f} s after stall_timeout")
        hang.unlink()
        seconds_until("cleared hang")
        ranks[1].kill()
        print(f"a killed rank: after {seconds_until('found crash'):.1f} s", flush=True)


def stragglers(runs, seed):
    delays = []
    for number in range(runs):
        draw = random.Random(f"{seed} {number}")
        job = job_for("nothing", draw.choice((2, 3, 8)), f"{seed} slow {number}")
        job.style, job.stage_loads, job.step_ms = draw.choice(("ddp", "fsdp")), (1,), draw.choice((200, 1000))
        onset, rank = draw.randrange(20, 200), draw.randrange(job.ranks)
        job.steps = onset + 40_000 // job.step_ms
        job.delays = [
            Delay(draw.choice(PHASES), job.step_ms * draw.uniform(0.2, 0.8), [rank], range(onset, job.steps))
        ]
        playback, watching = watched(job)
        if [(event, ranks) for event, _, ranks in watching.events] == [("found", [rank])]:
            delays.append(watching.told[0][0] - playback.start_of(onset))
        else:
            print(f"wrong: {job}", *watching.told, sep="\n  ", file=sys.stderr)
    print(f"a new straggler: {len(delays)} of {runs} announced once and rightly", end=", ")
    print(f"after {statistics.median(delays):.0f} s as a median and {max(delays):.0f} s at most", flush=True)


def healthy(steps, seed):
    alerts = looks = 0
    for number in range(-(-steps // STEPS_IN_A_JOB)):
        draw = random.Random(f"{seed} {number}")
        case = draw.choice(("nothing", "nothing", f"nothing, {OVERLAP}", "nothing, sampled"))
        job = job_for(case, draw.choice((2, 3, 4, 8)), f"{seed} healthy {number}")
        # Uneven stages are a true finding.
        job.steps, job.stage_loads = min(steps, STEPS_IN_A_JOB), (1,) * len(job.stage_loads)
        watching = watched(job)[1]
        looks += watching.now // LOOK_EVERY_S
        if found := [each for each in watching.told if each[1] == "found"]:
            alerts += len(found)
            print(f"false: {job}", *found, sep="\n  ", file=sys.stderr)
    print(f"false alerts: {alerts} in {steps:,} healthy steps and {looks:,} looks", flush=True)


def large(ranks, steps):
    onset = steps - 15
    job = Job(ranks, steps, step_ms=1000, delays=[Delay("data", 300, [5], range(onset, steps))])
    with tempfile.TemporaryDirectory() as directory:
        playback, watching, costs = Playback(job, Path(directory)), Watching(directory), []
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        while watching.now < playback.end_s:
            playback.write_until(watching.now + LOOK_EVERY_S)
            began = time.process_time()
            watching.look()
            costs.append(time.process_time() - began)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024
    assert [ranks for _, _, ranks in watching.events] == [[5]], watching.told
    print(f"{ranks:,} ranks at a step a second: {statistics.mean(costs[-10:]):.2f} CPU-s a look", end=", ")
    delay = watching.told[0][0] - playback.start_of(onset)
    print(f"{grown:.0f} MB more memory, a straggler after {delay:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a little of each simulation")
    parser.add_argument("--healthy-steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    large(*((8, 30) if arguments.quick else (1024, 70)))
    if not arguments.quick:
        stoppages()
    stragglers(1 if arguments.quick else 20, arguments.seed)
    healthy(40 if arguments.quick else arguments.healthy_steps, arguments.seed)


if __name__ == "__main__":
    main()
