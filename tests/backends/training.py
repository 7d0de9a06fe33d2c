"""What a run of train.py must look like in a backend."""

from pathlib import Path

TRAIN = Path(__file__).with_name("train.py")
PHASES = ["data", "forward", "backward", "optimizer"]


def assert_whole_steps(roots, steps, ranks):
    """One trace for each step, with every rank in it and the four phases under each rank."""
    assert [root["torch.step"] for root in roots] == list(range(steps))
    assert len({root.trace_id for root in roots}) == steps
    for root in roots:
        assert (root.name, root.parent_id) == ("step", "")
        assert sorted(rank.name for rank in root.children) == [f"rank {r}" for r in range(ranks)]
        for rank in root.children:
            phases = [span for span in rank.children if span.kind == "phase"]
            assert [phase.name for phase in phases] == PHASES
            for phase in phases:
                assert rank.start <= phase.start <= phase.end <= rank.end
                assert (phase["torch.rank"], phase["torch.step"]) == (rank["torch.rank"], root["torch.step"])


def train_traced(jobs, steps, **env):
    """Two ranks of train.py, sooner than torchrun would start them."""
    script = f"""
        import runpy, otel_torch
        otel_torch.instrument()
        runpy.run_path({str(TRAIN)!r})
    """
    return jobs.ranks(2, script, steps, env=env)
