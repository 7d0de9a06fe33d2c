"""Our times against torch.profiler's."""

import statistics

import pytest


def test_each_phase_lasts_as_long_as_the_profiler_says(on_device):
    job = on_device("""
        import json, torch, otel_torch
        from otel_torch._cli.gpu_checks import profiled_kernels
        from tests.gpu import device

        device.provide_profiler()
        model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(4)]).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        x = torch.ones(2048, 2048, device="cuda")

        def between_markers(call):
            torch.cuda._sleep(1)
            result = call()
            torch.cuda._sleep(1)
            return result

        def step():
            optimizer.zero_grad()
            loss = between_markers(lambda: model(x)).mean()
            between_markers(loss.backward)
            between_markers(optimizer.step)

        otel_torch.instrument()
        step()
        with profiled_kernels() as kernels:
            device.run_ahead()
            for _ in range(5):
                step()
            device.catch_up()
        markers = kernels[-30:]
        print(json.dumps([b.start - a.start - a.duration for a, b in zip(markers[::2], markers[1::2])]))
    """)
    assert len(job.result) == 15
    for index, phase in enumerate(("forward", "backward", "optimizer")):
        spans = job.spans.named(phase)[1:]
        assert [span["torch.clock"] for span in spans] == ["cuda"] * 5
        ours, theirs = (
            statistics.median(s.end - s.start for s in spans),
            statistics.median(job.result[index::3]),
        )
        assert abs(ours - theirs) <= 30_000 + 0.02 * theirs, (phase, ours, theirs)


@pytest.mark.timeout(120)
def test_the_doctor_finds_nothing_wrong(on_device):
    job = on_device("""
        import sys
        from otel_torch._cli.main import main

        sys.exit(main(["doctor", "--gpu"]))
    """)
    print(job.stdout)
    assert "No problems found." in job.stdout
    assert job.stdout.count(" ok ") == (8 if on_device.is_real else 5)
    assert ("did not record the kernels" in job.stdout) != on_device.is_real
    assert not job.spans, "the check's spans went to the user's destination"
