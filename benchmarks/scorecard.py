"""How often the report is right about simulated jobs with planted faults, and wrong about healthy ones.

    python benchmarks/scorecard.py [--quick] [--runs N] [--seed N]

A faulty run counts as right only if the stragglers and hangs found are exactly those planted, with their
ranks, phases and steps, and costs within 15% of the time injected. Any straggler or hang in a healthy run
is a false alarm. It exits with 1 below 95% right or above 1% false alarms.
"""

import argparse
import gc
import random
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from otel_torch._analysis.assembly import assemble
from otel_torch._analysis.report import report_on
from otel_torch._analysis.spans import SpanStore
from tests.report.synthetic import Delay, Job

PHASES = ("data", "forward", "backward", "optimizer", "other")
SIZES = (2, 2, 3, 4, 8, 8, 16, 32, 64)
LARGE_SIZES = (256, 1024)
FAULTY = ("steady", "every tenth step", "moving", "two at once", "steady, sampled", "hang")
HEALTHY = (
    "nothing",
    "rank 0 evaluates and saves",
    "evenly input-bound",
    "uneven batches",
    "nothing, sampled",
)


def job_for(case, ranks, seed):
    draw = random.Random(seed)
    job = Job(ranks=ranks, steps=32 if ranks > 64 else draw.choice((40, 60, 100)), seed=seed)
    job.style = draw.choice(("ddp", "fsdp", "pipeline") if ranks >= 4 else ("ddp", "fsdp"))
    if job.style == "pipeline":
        job.stage_loads = tuple(draw.uniform(0.7, 1.4) for _ in range(2 if ranks < 16 else 4))
    job.step_ms = draw.choice((50, 200, 1000))
    job.noise = draw.uniform(0.01, 0.06)
    job.spikes = draw.choice((0, 0.002, 0.01))
    job.skew_ms = draw.choice((0, 20, 3000))
    job.ranks_per_machine = draw.choice((1, 2)) if ranks <= 8 else 8
    plant(job, case, draw)
    return job


def plant(job, case, draw):
    first, second = draw.sample(range(job.ranks), 2)
    # Only a pipeline's first stage loads data.
    phase, other_phase = draw.sample(PHASES[job.style == "pipeline" :], 2)
    step_ms = job.step_ms * (len(job.stage_loads) + 1) / 2
    steady = Delay(phase, step_ms * draw.uniform(0.15, 1), [first])
    tenth = Delay(
        other_phase, step_ms * draw.uniform(1, 4), [second], range(draw.randrange(10), job.steps, 10)
    )
    if case.endswith("sampled"):
        job.sample_every, job.steps = 5, job.steps * (2 if job.ranks > 64 else 4)
    if case.startswith("steady"):
        job.delays = [steady]
    elif case == "every tenth step":
        job.delays = [tenth]
    elif case == "two at once":
        job.delays = [steady, draw.choice((tenth, Delay(other_phase, steady.ms * 1.5, [second])))]
    elif case == "moving":
        stay, order = draw.choice((1, 1, 5)), draw.sample(range(job.ranks), job.ranks)
        job.delays = [Delay(phase, step_ms * draw.uniform(0.5, 2), lambda s: [order[s // stay % job.ranks]])]
    elif case == "hang":
        how = draw.choice((phase, "die") if job.style == "pipeline" else (phase, phase, "skip", "die"))
        job.hang = first, draw.randrange(5, job.steps), how
    elif case == "rank 0 evaluates and saves":
        job.pauses = [
            Delay(cause, 5 * step_ms, [0], range(7, job.steps, 8)) for cause in ("eval", "checkpoint")
        ]
    elif case == "evenly input-bound":
        job.data_ms = step_ms * draw.uniform(0.5, 2)
    elif case == "uneven batches":
        job.uneven_batches = 0.3


def blame(job):
    store = SpanStore()
    for rank, spans in job.spans().items():
        for document in job.documents(rank, spans):
            store.add(document)
    findings = report_on(assemble(store, job.run_id)).findings
    return [finding for finding in findings if finding.kind in ("straggler", "hang")]


def is_right(job, findings):
    if job.hang:
        rank, _, how = job.hang
        found = [(finding.kind, finding.ranks) for finding in findings]
        return found == [("hang", [rank])] and how in ("skip", "die", findings[0].phase)
    return len(findings) == len(job.delays) and all(
        any(tells(job, delay, finding) for finding in findings) for delay in job.delays
    )


def tells(job, delay, finding):
    # Warm-up is too noisy to vouch for, and a sampled run does not hold every step.
    steps = {step for step in range(job.steps) if delay.ranks_in(step)}
    injected = delay.ms * len(steps) / job.steps
    required = {step for step in steps if step >= 2 and step % job.sample_every == 0}
    ranks = [{rank for step in some for rank in delay.ranks_in(step)} for some in (required, steps)]
    return (
        (finding.kind, finding.phase) == ("straggler", delay.phase)
        and ranks[0] <= set(finding.ranks) <= ranks[1]
        and abs(finding.cost_ms_per_step - injected) <= 0.15 * injected
        and (delay.steps is None or required <= set(finding.steps) <= steps)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one small run of each case")
    parser.add_argument("--runs", type=int, default=20, help="of each case")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    runs = 1 if arguments.quick else arguments.runs
    large = () if arguments.quick else LARGE_SIZES

    right = Counter()
    gc.disable()
    print(f"{'case':28} {'runs':>5} {'right':>6}")
    for case in (*FAULTY, *HEALTHY):
        for number in range(runs):
            seed = f"{arguments.seed} {case} {number}"
            small = random.Random(seed).choice(SIZES[: 5 if arguments.quick else None])
            job = job_for(case, large[number] if number < len(large) else small, f"job {seed}")
            findings = blame(job)
            if is_right(job, findings):
                right[case] += 1
            else:
                print(
                    f"wrong: {job}", *(finding.message for finding in findings), sep="\n  ", file=sys.stderr
                )
            gc.collect()
        print(f"{case:28} {runs:5} {right[case]:6}", flush=True)
    found, faulty = sum(right[case] for case in FAULTY), runs * len(FAULTY)
    healthy = runs * len(HEALTHY)
    alarms = healthy - sum(right[case] for case in HEALTHY)
    print(f"right: {found} of {faulty} faulty runs ({found / faulty:.1%})")
    print(f"false alarms: {alarms} of {healthy} healthy runs ({alarms / healthy:.1%})")
    return found < 0.95 * faulty or alarms > 0.01 * healthy


if __name__ == "__main__":
    sys.exit(main())
