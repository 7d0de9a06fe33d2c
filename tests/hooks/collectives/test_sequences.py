"""A group's name and a sequence number mean the same call on every rank, or are left out."""

import pytest

from tests.hooks.collectives.support import assert_all_pair_up, collectives, paired, run, said

# Each call has a size of its own, which tells the test which spans belong together.
ROUNDS = """
    dist.init_process_group("gloo")
    moments = {
        0: {0: trace},
        1: {1: trace, 3: otel_torch.uninstrument, 4: trace},
        2: {2: trace, 3: otel_torch.shutdown, 4: trace},
    }
    for turn in range(6):
        moments[rank].get(turn, lambda: None)()
        dist.all_reduce(torch.ones(100 + turn))
        if sys.argv[1] == "compound":
            dist.monitored_barrier()
            dist.reduce_scatter(torch.ones(200 + turn), [torch.ones(200 + turn)] * 3)
        if rank < 2:
            (dist.recv if rank else dist.send)(torch.ones(300 + turn), 1 - rank)
    dist.monitored_barrier()
"""


@pytest.mark.parametrize(("calls", "flight_recorder"), [("plain", 2000), ("plain", 0), ("compound", 2000)])
def test_ranks_that_look_at_different_moments_never_pair_wrongly(jobs, calls, flight_recorder):
    _, spans = run(jobs, 3, ROUNDS, calls, env={"TORCH_FR_BUFFER_SIZE": flight_recorder})

    for (_, _, sequence), members in paired(spans).items():
        if sequence is not None:
            assert len({said(span, "bytes") for span in members}) == 1
            assert len({span["torch.rank"] for span in members}) == len(members)
    numbers = {}
    for span in spans.named("all_reduce") + spans.named("reduce_scatter"):
        if (number := said(span, "sequence")) is not None:
            assert numbers.setdefault(said(span, "bytes"), number) == number

    def numbered(rank, name):
        return [said(span, "sequence") is not None for span in collectives(spans, rank) if span.name == name]

    assert numbered(0, "all_reduce") == numbered(0, "send") == [True] * 6
    # The latest torch does not record enough to account for calls that are made of others.
    if calls == "plain":
        assert set(numbered(1, "all_reduce") + numbered(2, "all_reduce")) == {bool(flight_recorder)}
    assert numbered(1, "recv") == [False] * 4


def test_groups_and_messages_are_told_apart(jobs):
    script = """
        from torch.distributed.device_mesh import init_device_mesh

        trace()
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        unnamed = init_device_mesh("cpu", (2, 2))
        whole = init_device_mesh("cpu", (4,), mesh_dim_names=("all",))
        with span("meshes"):
            for owner, dimension in ((mesh, "dp"), (mesh, "tp"), (unnamed, 0), (whole, 0)):
                dist.all_reduce(x, group=owner.get_group(dimension))

        group, other = mesh["dp"].get_group(), (rank + 2) % 4
        if rank < 2:
            works = [dist.isend(torch.ones(n), other, group, tag) for n, tag in ((1, 0), (2, 7), (3, 0))]
            for work in works:
                work.wait()
        else:
            for size, tag in ((2, 7), (1, 0), (3, 0)):
                dist.recv(torch.ones(size), other, group, tag)
        if rank < 2:
            (dist.recv if rank else dist.send)(x, 1 - rank)
        dist.monitored_barrier()
        dist.barrier()
        with span("from anyone"):
            for source in (None, other):
                dist.send(x, other, group) if rank < 2 else dist.recv(x, source, group)
        dist.monitored_barrier()
    """
    _, spans = run(jobs, 4, script)

    for parent in spans.named("meshes"):
        assert [said(span, "mesh_dim") for span in parent.children] == ["dp", "tp", None, "all"]
    from_anyone = [span for parent in spans.named("from anyone") for span in parent.children]
    assert_all_pair_up(type(spans)(span for span in spans if span not in from_anyone))
    received = [
        (span["torch.rank"], said(span, "peer"), said(span, "sequence"))
        for span in from_anyone
        if span.name == "recv"
    ]
    assert sorted(received, key=str) == [(2, 0, None)] * 2 + [(3, 1, None)] * 2


def test_sampled_steps_pair_and_an_untraced_rank_notices_nothing(jobs):
    script = """
        if rank < 2:
            trace(sample_every=3)
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(7):
            model(x).sum().backward()
            optimizer.step()
        print(dist.group.WORLD._get_sequence_number_for_group())
        dist.monitored_barrier()
    """
    ranks, spans = run(jobs, 3, script)

    assert len({rank.result for rank in ranks}) == 1
    first, second = (
        {
            span["torch.step"]: said(span, "sequence")
            for span in collectives(spans, rank)
            if span.name == "all_reduce"
        }
        for rank in range(2)
    )
    assert [first[step] for step in (0, 3, 6)] == [second[step] for step in (0, 3, 6)]
    assert first[6] - first[3] == 3
