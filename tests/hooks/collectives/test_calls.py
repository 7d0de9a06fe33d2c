"""Each kind of call on real gloo ranks: what its span says, and when it ends."""

from tests.hooks.collectives.support import assert_all_pair_up, collectives, run, said


def test_every_operation_has_a_span_that_pairs_across_ranks(jobs):
    script = """
        from torch.distributed import all_reduce as imported_before

        dist.init_process_group("gloo")
        trace()
        pieces = lambda: [torch.ones(2) for _ in range(world)]
        piece = torch.ones(2)

        imported_before(x)
        assert x.tolist() == [3] * 6
        with torch.inference_mode():
            dist.all_reduce(torch.ones(1, dtype=torch.float64))
        dist.all_reduce(torch.eye(2).to_sparse())
        dist.all_reduce_coalesced([x, piece])
        dist.all_gather(pieces(), piece)
        dist.all_gather_into_tensor(x, piece)
        dist.reduce_scatter(piece, pieces())
        dist.reduce_scatter_tensor(piece, x)
        dist.all_to_all_single(torch.ones(6), x)
        dist.broadcast(x, 1)
        dist.reduce(x, 2)
        dist.gather(piece, pieces() if rank == 0 else None)
        dist.scatter(piece, pieces() if rank == 0 else None)
        dist.monitored_barrier()
        ring = [dist.P2POp(dist.isend, x, (rank + 1) % 3), dist.P2POp(dist.irecv, x + 1, (rank - 1) % 3)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        dist.barrier()
    """
    _, spans = run(jobs, 3, script)

    assert_all_pair_up(spans)
    for rank in range(3):
        calls = collectives(spans, rank)
        assert [(span.name, said(span, "bytes")) for span in calls] == [
            *(("all_reduce", size) for size in (24, 8, 40, 32)),
            *[("all_gather", 24)] * 2,
            *[("reduce_scatter", 24)] * 2,
            ("all_to_all", 24),
            ("broadcast", 24),
            ("reduce", 24),
            ("gather", 8),
            ("scatter", 8),
            ("monitored_barrier", 0),
            ("send", 24),
            ("recv", 24),
            ("barrier", 0),
        ]
        assert {(said(span, "op") == span.name, span["torch.clock"], span.error) for span in calls} == {
            (True, "host", None)
        }
        assert "launch_only" not in {span.attributes.get("torch.timing") for span in calls}


def test_a_span_lasts_until_its_work_completes_or_says_that_it_does_not(jobs):
    script = """
        import torch.distributed._functional_collectives as functional

        dist.init_process_group("gloo")
        trace()
        if rank == 0:
            with span("asynchronous"):
                work = dist.all_reduce(x, async_op=True)
            signal("launched")
            while not work.is_completed():
                time.sleep(0.01)
            with span("wait"):
                work.wait()
            with span("blocking"):
                dist.recv(x, 1)
            with span("waited for late"):
                works = [dist.irecv(torch.ones(6), 1) for _ in range(5)]
                await_signal("sent")
                time.sleep(0.01)
                for work in works:
                    work.wait()
            with span("dropped"):
                work = dist.isend(x, 1)
            await_signal("received")
        else:
            await_signal("launched")
            with span("late"):
                dist.all_reduce(x)
            time.sleep(0.05)
            for _ in range(6):
                dist.send(x, 0)
            signal("sent")
            dist.recv(x, 0)
            signal("received")
        work = None
        with span("waited for in C++"):
            functional.reduce_scatter_tensor(x, "sum", 0, dist.group.WORLD).wait()
        dist.barrier()
    """
    _, spans = run(jobs, 2, script)

    def timings(name):
        return [call.attributes.get("torch.timing") for span in spans.named(name) for call in span.children]

    (early,), (late,) = spans.one("asynchronous").children, spans.one("late").children
    assert early.start < early.parent.end < late.start < early.end <= spans.one("wait").start
    assert timings("asynchronous") == timings("blocking") == [None]
    assert spans.one("blocking").children[0].end > spans.named("send")[0].start
    # On a busy machine a wait can lose the CPU, which looks as if it had blocked.
    assert "upper_bound" in timings("waited for late")
    assert timings("dropped") == ["launch_only"]
    assert timings("waited for in C++") == ["launch_only"] * 2


def test_torch_behaves_as_it_did(jobs):
    script = """
        import contextlib, datetime, gc, weakref
        from torch._subclasses import FakeTensorMode
        import torch.distributed._functional_collectives as functional

        dist.init_process_group("gloo")
        patched = lambda: (dist.Work.wait, dist.ProcessGroup._end_coalescing, dist.DeviceMesh.__init__)

        def refusals():
            for call in (lambda: dist.all_gather([x], x), lambda: dist.broadcast(x, group_src=5)):
                try:
                    call()
                except Exception as error:
                    yield type(error), str(error)

        def compile_and_count():
            graphs = []
            def step(x):
                x = functional.all_reduce(x + 1, "sum", dist.group.WORLD)
                dist.all_reduce(x, async_op=True).wait()
                dist.reduce_scatter_tensor(torch.ones(3), x, async_op=True).wait()
                return x * 2
            torch._dynamo.reset()
            result = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)(x)
            return result.tolist(), len(graphs), torch._dynamo.utils.counters.pop("frames")

        before = patched(), list(refusals()), compile_and_count()
        trace()
        with span("refused"):
            assert list(refusals()) == before[1] and len(before[1]) == 2
        with span("compiled"):
            assert compile_and_count() == before[2]
        with span("not real"):
            for mode in (torch.device("meta"), FakeTensorMode()):
                with mode, contextlib.suppress(RuntimeError):  # older torch has no kernels for them
                    dist.all_reduce(torch.ones(1))

        class Own(dist.Work):
            pass
        try:
            Own().wait(datetime.timedelta(milliseconds=1))
        except RuntimeError as error:
            assert "timed out" in str(error)

        group, tensor = dist.new_group(), torch.ones(6)
        dist.reduce_scatter_tensor(torch.ones(3), tensor, group=group)
        dist.monitored_barrier()
        dist.destroy_process_group(group)
        gc.disable()
        group = weakref.ref(group)
        tensor = weakref.ref(tensor)
        assert (group(), tensor()) == (None, None)

        otel_torch.uninstrument()
        assert patched() == before[0]
        with span("uninstrumented"):
            dist.barrier()
    """
    _, spans = run(jobs, 2, script)

    for refused in spans.named("refused"):
        calls = [(call.name, bool(call.error), said(call, "sequence")) for call in refused.children]
        assert calls == [("all_gather", True, None), ("broadcast", True, None)]
    for compiled in spans.named("compiled"):
        names = [span.name for span in spans.of_kind("collective") if span.trace_id == compiled.trace_id]
        assert names == ["all_reduce", "all_reduce", "reduce_scatter"]
    assert [span.tree() for span in (*spans.named("not real"), *spans.named("uninstrumented"))] == [
        *["not real"] * 2,
        *["uninstrumented"] * 2,
    ]


def test_a_backend_that_we_do_not_know_is_counted_and_says_launch_only(jobs):
    script = """
        from torch.testing._internal.distributed.fake_pg import FakeStore

        trace()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        dist.all_reduce(x)
        dist.broadcast(x, 0)
    """
    _, spans = run(jobs, 1, script)

    calls = [(span.name, said(span, "sequence"), span["torch.timing"]) for span in collectives(spans, 0)]
    assert calls == [("all_reduce", 0, "launch_only"), ("broadcast", 1, "launch_only")]
