"""How often the report is right about simulated jobs with planted faults, and wrong about healthy ones.

    python benchmarks/scorecard.py [--quick] [--runs N] [--seed N] [--small]

A faulty run counts as right only if the faults found are exactly those planted, with their kinds, ranks,
phases and steps. The saving given for each must be within 15%, or 2% of a step, of what the same simulated
job saves without it, and the costs may not add up to more than was lost. Any such finding in a healthy run is
a false alarm. It exits with 1 below 95% right or above 1% false alarms.
"""

import argparse
import random
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from otel_torch._report.analysis.report import analyse
from otel_torch._report.readers.builder import TableBuilder
from tests.report.synthetic import Delay, Job

PHASES = ("data", "forward", "backward", "optimizer", "other")
SIZES = (2, 2, 3, 4, 8, 8, 16, 32, 64)
LARGE_SIZES = (256, 1024)
THREE_D, OVERLAP = "tensor, pipeline and data", "overlapped communication"
FAULTY = (
    *("steady", "every tenth step", "moving", "two at once", "steady, sampled", "hang"),
    *(THREE_D, OVERLAP, "sudden slowdown", "gradual slowdown", "uneven batches"),
)
HEALTHY = (
    *("nothing", "rank 0 evaluates and saves", "evenly input-bound", "nothing, sampled"),
    *(f"nothing, {THREE_D}", f"nothing, {OVERLAP}"),
)
# Pauses, slow stages and slow input are also in the healthy jobs, and are rightly found there.
BLAME = ("straggler", "hang", "slowdown", "slow_steps", "hotspot", "uneven_batches")


def job_for(case, ranks, seed):
    draw = random.Random(seed)
    job = Job(ranks=ranks, steps=32 if ranks > 64 else draw.choice((40, 60, 100)), seed=seed)
    job.style = draw.choice(("ddp", "fsdp", "pipeline") if ranks >= 4 else ("ddp", "fsdp"))
    if case.endswith(THREE_D):
        job.style, job.tensor_parallel, job.microbatches, job.jitter_ms = "one_f_one_b", 2, 4, 0.02
        job.ranks, job.steps = draw.choice((8, 16, 32)), 30
    elif case.endswith(OVERLAP):
        job.style, job.ranks = draw.choice(("ddp_on_streams", "fsdp_on_streams")), min(ranks, 16)
    if job.style in ("pipeline", "one_f_one_b"):
        job.stage_loads = tuple(draw.uniform(0.7, 1.4) for _ in range(2 if job.ranks < 16 else 4))
    job.step_ms = draw.choice((50, 200, 1000))
    job.noise = draw.uniform(0.01, 0.06)
    job.spikes = draw.choice((0, 0.002, 0.01))
    job.skew_ms = draw.choice((0, 20, 3000))
    job.ranks_per_machine = draw.choice((1, 2)) if job.ranks <= 8 else 8
    plant(job, case, draw)
    return job


def plant(job, case, draw):
    first, second = draw.sample(range(job.ranks), 2)
    # Only a pipeline's first stage loads data.
    phase, other_phase = draw.sample(PHASES[len(job.stage_loads) > 1 :], 2)
    step_ms = job.step_ms * (len(job.stage_loads) + 1) / 2
    steady = Delay(phase, step_ms * draw.uniform(0.25, 1), [first])
    tenth = Delay(
        other_phase, step_ms * draw.uniform(1, 4), [second], range(draw.randrange(10), job.steps, 10)
    )
    slowing = draw.choice(([first], range(job.ranks)))
    if case.endswith("sampled"):
        job.sample_every, job.steps, job.totals = (
            5,
            job.steps * (2 if job.ranks > 64 else 4),
            draw.random() < 0.5,
        )
    if case.startswith("steady") or case == THREE_D:
        job.delays = [steady]
    elif case == OVERLAP:
        # Inside forward and backward, such a job's cost is only a lower bound.
        job.delays = [replace(steady, phase=draw.choice(("data", "optimizer", "other")))]
    elif case == "every tenth step":
        job.delays = [tenth]
    elif case == "two at once":
        job.delays = [steady, draw.choice((tenth, Delay(other_phase, steady.ms * 1.5, [second])))]
    elif case == "moving":
        stay, order = draw.choice((1, 1, 5)), draw.sample(range(job.ranks), job.ranks)
        job.delays = [Delay(phase, step_ms * draw.uniform(0.5, 2), lambda s: [order[s // stay % job.ranks]])]
    elif case == "sudden slowdown":
        job.delays = [
            Delay(phase, 2 * steady.ms, slowing, range(draw.randrange(8, job.steps - 8), job.steps))
        ]
    elif case == "gradual slowdown":
        job.delays = [Delay(phase, lambda step: 4 * steady.ms * step / job.steps, slowing)]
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
        job.uneven_batches, job.shapes = 0.5, draw.random() < 0.5


def blame(job):
    builder = TableBuilder()
    for rank, spans in job.spans().items():
        for document in job.documents(rank, spans):
            builder.add(document, "")
    return [finding for finding in analyse(builder.finish("")).findings if finding.kind in BLAME]


def is_right(case, job, findings):
    found = [(finding.kind, finding.ranks) for finding in findings]
    if job.hang:
        rank, _, how = job.hang
        return found == [("hang", [rank])] and how in ("skip", "die", findings[0].phase)
    if job.uneven_batches:
        return found == [("uneven_batches", [])]
    if len(findings) != len(job.delays):
        return False
    if not job.delays:
        return True
    step_ms = job.duration_ms() / job.steps

    def saved_without(*delays):
        return (
            step_ms
            - replace(job, delays=[d for d in job.delays if d not in delays]).duration_ms() / job.steps
        )

    def tells(delay, finding):
        saved = saved_without(delay)
        is_priced = abs(finding.details["saved_alone_ms"] - saved) <= max(0.15 * saved, 0.02 * step_ms)
        return is_priced and (
            tells_slowdown(case, job, delay, finding)
            if "slowdown" in case
            else tells_straggler(job, delay, finding)
        )

    # With uneven stages a fault overlaps theirs, and takes a share of that.
    is_bounded = len(job.stage_loads) > 1 or sum(
        f.cost_ms_per_step for f in findings
    ) <= 1.15 * saved_without(*job.delays)
    return is_bounded and all(
        any(f.phase == delay.phase and tells(delay, f) for f in findings) for delay in job.delays
    )


def tells_slowdown(case, job, delay, finding):
    ranks = [] if len(delay.ranks) == job.ranks else delay.ranks
    return (finding.kind, finding.ranks, finding.details.get("shape")) == (
        "slowdown",
        ranks,
        case.split()[0],
    ) and (delay.steps is None or finding.details["since_step"] == delay.steps[0])


def tells_straggler(job, delay, finding):
    # Warm-up is too noisy to vouch for, and a sampled run does not hold every step.
    steps = {step for step in range(job.steps) if delay.ranks_in(step)}
    required = {step for step in steps if step >= 2 and step % job.sample_every == 0}
    ranks = [{rank for step in some for rank in delay.ranks_in(step)} for some in (required, steps)]
    return (
        finding.kind == "straggler"
        and ranks[0] <= set(finding.ranks) <= ranks[1]
        and (delay.steps is None or required <= set(finding.steps) <= steps)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one small run of each case")
    parser.add_argument("--runs", type=int, default=20, help="of each case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--small", action="store_true", help="no job of more than 8 ranks, where the case allows"
    )
    arguments = parser.parse_args()
    runs, small = 1 if arguments.quick else arguments.runs, arguments.quick or arguments.small
    large = () if small else LARGE_SIZES

    right = Counter()
    print(f"{'case':36} {'runs':>5} {'right':>6}")
    for case in (*FAULTY, *HEALTHY):
        for number in range(runs):
            seed = f"{arguments.seed} {case} {number}"
            ranks = random.Random(seed).choice(SIZES[: 5 if small else None])
            job = job_for(case, large[number] if number < len(large) else ranks, f"job {seed}")
            findings = blame(job)
            if is_right(case, job, findings):
                right[case] += 1
            else:
                told = ((f.kind, f.ranks[:8], f.phase, f.cost_ms_per_step, f.steps[:8]) for f in findings)
                print(f"wrong: {job}", *told, sep="\n  ", file=sys.stderr)
        print(f"{case:36} {runs:5} {right[case]:6}", flush=True)
    found, faulty = sum(right[case] for case in FAULTY), runs * len(FAULTY)
    healthy = runs * len(HEALTHY)
    alarms = healthy - sum(right[case] for case in HEALTHY)
    print(f"right: {found} of {faulty} faulty runs ({found / faulty:.1%})")
    print(f"false alarms: {alarms} of {healthy} healthy runs ({alarms / healthy:.1%})")
    return found < 0.95 * faulty or alarms > 0.01 * healthy


if __name__ == "__main__":
    sys.exit(main())
