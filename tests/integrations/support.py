from importlib.util import find_spec

import pytest

from tests.support.processes import free_port
from tests.support.traces import Spans

_LETTERS = {"data": "d", "forward": "F", "loss": "L", "backward": "B", "optimizer": "O"}


def needs(*modules):
    """Marks for a file of tests. It imports nothing, since collection must stay quick without them."""
    missing = [module for module in modules if not _is_installed(module)]
    return [pytest.mark.frameworks, pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")]


def _is_installed(module):
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def steps_of(spans, rank=0):
    return Spans(s for s in spans.of_kind("rank") if s["torch.rank"] == rank and s["torch.pass"] == "step")


def outline(spans, rank=0):
    """A rank's steps and passes by their phases, as in `["0: d O(F B)", "eval: d F"]`. Strays come last."""
    own = Spans(span for span in spans if span["torch.rank"] == rank)
    lines = [
        f"{top.attributes.get('torch.step', top['torch.pass'])}: {' '.join(_phases_under(top))}"
        for top in own.of_kind("rank")
    ]
    return lines + [f"stray {span.name}" for span in own.of_kind("phase") if top_of(span) is None]


def top_of(span):
    while span is not None and span.kind != "rank":
        span = span.parent
    return span


def _phases_under(span):
    for child in span.children:
        inner = list(_phases_under(child))
        if child.kind != "phase":
            yield from inner
        else:
            yield _LETTERS[child.name] + (f"({' '.join(inner)})" if inner else "")


def torchrun(jobs, script):
    """Two ranks under `otel-torch run`, which write to `traces` in the jobs' directory."""
    launcher = ("torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    return jobs.command("otel-torch", "run", "--directory", "traces", "--", *launcher, jobs.write(script))
