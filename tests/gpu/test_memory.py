"""`memory=True`, on torch's real caching allocator."""

MIB = 2**20


def test_the_peak_is_the_one_inside_the_span(on_device):
    job = on_device("""
        import torch, otel_torch

        def allocate(mebibytes):
            return torch.empty(mebibytes * 2**20, dtype=torch.uint8, device="cuda")

        otel_torch.configure()
        allocate(500)
        kept = allocate(20)
        with otel_torch.span("outer", memory=True):
            allocate(100)
            with otel_torch.span("inner", memory=True):
                allocate(40)
            with otel_torch.span("idle", memory=True):
                pass
            with otel_torch.span("round a reset", memory=True):
                allocate(60)
                assert torch.cuda.max_memory_allocated() == 500 * 2**20
                torch.cuda.reset_peak_memory_stats()
        assert torch.cuda.max_memory_allocated() == 20 * 2**20
    """)
    peaks = {span.name: span["torch.memory.peak_bytes"] / MIB for span in job.spans}
    assert peaks == {"outer": 120, "inner": 60, "idle": 20, "round a reset": 80}


RANDOM_ALLOCATIONS = """
    import contextlib, hashlib, json, random, re, sys, torch, otel_torch

    traced = sys.argv[1] == "traced"
    interfaces = [each for each in (torch.cuda, torch.accelerator) if hasattr(each, "memory_stats")]
    choose = random.Random(5)
    tensors, open_peaks, peaks, readings = [], [], {}, hashlib.sha256()

    def note(lines):
        # How blocks are split depends on the addresses that the driver happens to give.
        kept = [line for line in lines if not re.search("inactive_split|Non-releasable", line)]
        readings.update(repr(kept).encode())

    def block(depth):
        for _ in range(choose.randint(2, 8)):
            action = choose.random()
            if action < 0.35:
                tensors.append(torch.empty(int(2 ** choose.uniform(4, 24)), dtype=torch.uint8, device="cuda"))
                open_peaks[:] = [max(peak, torch.cuda.memory_allocated()) for peak in open_peaks]
            elif action < 0.7 and tensors:
                tensors.pop(choose.randrange(len(tensors)))
            elif action < 0.85 and depth < 4:
                name = f"span {len(peaks)}"
                peaks[name] = None
                with otel_torch.span(name, memory=True) if traced else contextlib.nullcontext():
                    open_peaks.append(torch.cuda.memory_allocated())
                    block(depth + 1)
                    peaks[name] = open_peaks.pop()
            elif action < 0.87:
                choose.choice(interfaces).reset_peak_memory_stats()
            elif action < 0.89:
                torch.cuda.empty_cache()
            else:
                note(repr(item) for interface in interfaces for item in interface.memory_stats().items())

    otel_torch.instrument()
    torch.ones(1, device="cuda")
    for _ in range(150):
        block(0)
    otel_torch.uninstrument()
    note(torch.cuda.memory_summary().split("|" + "-" * 75))
    print(json.dumps([peaks, readings.hexdigest()]))
"""


def test_random_allocations_give_exact_peaks_and_torchs_own_figures_are_unchanged(on_device):
    untraced = on_device(RANDOM_ALLOCATIONS, "untraced")
    job = on_device(RANDOM_ALLOCATIONS, "traced")
    assert job.result == untraced.result
    peaks, _ = job.result
    assert len(peaks) > 200
    assert {span.name: span["torch.memory.peak_bytes"] for span in job.spans.of_kind("user")} == peaks


def test_running_out_of_memory_reaches_the_user_and_device_time_goes_on(on_device):
    job = on_device("""
        import torch, otel_torch

        otel_torch.configure()
        too_much = 2 * torch.cuda.get_device_properties(0).total_memory
        torch.cuda._sleep(1)
        try:
            with otel_torch.span("greedy", memory=True):
                kept = torch.empty(20 * 2**20, dtype=torch.uint8, device="cuda")
                torch.empty(too_much, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            with otel_torch.span("after", memory=True):
                kept.zero_()
    """)
    greedy, after = job.spans.one("greedy"), job.spans.one("after")
    assert "OutOfMemoryError" in greedy.error and after.error is None
    for span in (greedy, after):
        assert (span["torch.clock"], span["torch.memory.peak_bytes"]) == ("cuda", 20 * MIB)
