"""How often the report is right about how a job ended, and about the rank that failed first.

Each job is real: DDP on gloo under torchrun, with an ending at a random rank, step and place. To save the
time of importing torch, its processes are forks (tests/support/forked_launch.py). Half run under
`otel-torch run`, and half call `instrument()` under plain torchrun. Each is read from files and from Jaeger.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import otel_torch
from otel_torch._report.readers.errors import SourceError
from tests.monitors.endings import CAUSES, HEALTHY, PLACES, Ending, verdict_of
from tests.support.jaeger import Jaeger
from tests.support.processes import Jobs

LAUNCHERS = {"otel-torch": "otel-torch run", "torchrun": "instrument()"}
SCORES = ("state right", "first rank right", "cause right", "unknown", "false all-clear")


def random_ending(chance: random.Random, launcher: str) -> Ending:
    how, ranks, steps = chance.choice([*HEALTHY, *CAUSES]), chance.randint(2, 4), chance.randint(5, 40)
    places = [place for place in PLACES if how != "uneven" or place.startswith("after")]
    return Ending(
        how,
        launcher,
        ranks,
        steps,
        rank=chance.randrange(ranks),
        step=chance.randrange(steps - 1),
        place=chance.choice(places),
        peers_busy_s=chance.choice([0, 0, 0.5]),
        peers_handle_sigterm=chance.random() < 0.2,
        wraps_errors=chance.random() < 0.2,
    )


def score(ending: Ending, said: tuple) -> Counter:
    (state, ranks, cause), (true_state, true_ranks, true_cause) = said, ending.truth
    has_failed = true_state == "failed"
    marks = (
        state == true_state,
        has_failed and ranks == true_ranks,
        has_failed and (ranks, cause) == (true_ranks, true_cause),
        state == "unknown",
        has_failed and state in ("finished", "running"),
    )
    return Counter({"jobs": 1, "failed": has_failed, **dict(zip(SCORES, marks, strict=True))})


def read(source: object, run_id: str) -> tuple:
    try:
        return verdict_of(otel_torch.load(source, run=run_id).report)
    except SourceError:  # nothing of the job arrived
        return "unknown", None, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="two jobs, only to show that it runs")
    arguments = parser.parse_args()
    chance, totals = random.Random(arguments.seed), defaultdict(Counter)
    with tempfile.TemporaryDirectory() as folder:
        jobs, jaeger = Jobs(Path(folder)), Jaeger(Path(folder)).start()
        try:
            for number in range(2 if arguments.quick else arguments.jobs):
                ending, run_id = random_ending(chance, list(LAUNCHERS)[number % 2]), f"job{number}"
                files = Path(folder, run_id)
                ending.start(jobs, run_id=run_id, directory=files, endpoint=jaeger.http_endpoint).wait(None)
                for name, source in (("files", files), ("Jaeger", jaeger.query_url)):
                    said = read(source, run_id)
                    totals[LAUNCHERS[ending.launcher], name].update(score(ending, said))
                    if said != ending.truth:
                        print(f"{run_id} from {name}: {said} for {ending}", file=sys.stderr, flush=True)
        finally:
            jobs.close()
            jaeger.kill()
    print(f"| Started with | Read from | {' | '.join(name.capitalize() for name in SCORES)} |")
    print("|---" * (2 + len(SCORES)) + "|")
    for (launcher, source), counts in totals.items():
        wholes = (counts["jobs" if name in ("state right", "unknown") else "failed"] for name in SCORES)
        cells = (f"{counts[name]:d} of {whole:d}" for name, whole in zip(SCORES, wholes, strict=True))
        print(f"| `{launcher}` | {source} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
