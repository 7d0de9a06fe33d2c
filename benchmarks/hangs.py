"""How often the report names exactly the ranks at fault, from the Flight Recorder dumps of modelled jobs.

    python benchmarks/hangs.py [--quick] [--runs N] [--seed N]

Each job has 3 to 64 ranks and a random mix of tensor, pipeline, data and expert parallelism. The last line is
the time to read a hang of 1,024 ranks. Dumps with no history cannot say which rank of a pair went wrong, so
the report names both, which counts as inexact. It exits with 1 if over 1% of the reports miss a culprit.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import otel_torch
from tests.report.nccl_job import FAULTS, NcclJob, random_job

CASES = [*((fault, 1) for fault in FAULTS), ("host", 2), ("dead", 2), ("gpu error", 2)]


def blamed(directory):
    return {rank for finding in otel_torch.load(directory).report["findings"] for rank in finding["ranks"]}


def score(fault, culprits, seeds):
    counts = Counter()
    for seed in seeds:
        job = random_job(random.Random(seed), fault, culprits)
        with tempfile.TemporaryDirectory() as directory:
            named = blamed(job.write(Path(directory)))
        counts.update(jobs=1, exact=int(named == set(job.faults)), missed=int(not named >= set(job.faults)))
    print("{:10} on {}: {exact:4} of {jobs} exact, {missed} miss a culprit".format(fault, culprits, **counts))
    return counts


def time_large_job(data):
    job = NcclJob(tensor=8, pipeline=4, data=data, faults={11: ("host", 60)})
    with tempfile.TemporaryDirectory() as directory:
        job.write(Path(directory))
        start = time.process_time()
        named = blamed(directory)
    print(f"{len(job.ranks):,} ranks: {time.process_time() - start:.1f} CPU-s, and it names {sorted(named)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--runs", type=int, default=100, help="for each fault")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + (2 if options.quick else options.runs))
    total = sum((score(fault, culprits, seeds) for fault, culprits in CASES), Counter())
    exact, missed = total["exact"] / total["jobs"], total["missed"] / total["jobs"]
    print(f"exact: {exact:.1%}; a culprit missed: {missed:.1%}")
    time_large_job(2 if options.quick else 32)
    return missed > 0.01 and not options.quick


if __name__ == "__main__":
    sys.exit(main())
