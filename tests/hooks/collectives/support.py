"""What the tests on gloo ranks share."""

import textwrap
from collections import defaultdict

from tests.support.traces import read_directory

PRELUDE = """
    import json, os, sys, time, warnings, torch, torch.distributed as dist
    import otel_torch
    from otel_torch import span

    warnings.simplefilter("ignore", FutureWarning)
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    x = torch.ones(6)

    def trace(**settings):
        otel_torch.configure(directory="traces", print_summary=False, **settings)
        otel_torch.instrument(skip=["gc"])

    def signal(name):
        open(name, "w").close()

    def await_signal(name):
        while not os.path.exists(name):
            time.sleep(0.01)
"""


def with_prelude(script):
    return textwrap.dedent(PRELUDE) + textwrap.dedent(script)


def run(jobs, count, script, *arguments, **options):
    ranks = jobs.ranks(count, with_prelude(script), *arguments, **options)
    return ranks, read_directory(jobs.directory)


def collectives(spans, rank):
    return [span for span in spans.of_kind("collective") if span["torch.rank"] == rank]


def said(span, name):
    return span.attributes.get(f"torch.collective.{name}")


def paired(spans):
    """The spans of each call, by what names it on every rank."""
    calls = defaultdict(list)
    for span in spans.of_kind("collective"):
        rank, peer = span["torch.rank"], said(span, "peer")
        route = {"send": (rank, peer), "recv": (peer, rank)}.get(span.name)
        calls[said(span, "group"), route, said(span, "sequence")].append(span)
    return calls


def assert_all_pair_up(spans):
    for (group, route, sequence), members in paired(spans).items():
        assert None not in (group, sequence)
        ranks = {span["torch.rank"] for span in members}
        assert len(ranks) == len(members) == (2 if route else said(members[0], "group_size"))
        assert len({said(span, "bytes") for span in members}) == 1
        assert len({span.name for span in members}) == (2 if route else 1)
