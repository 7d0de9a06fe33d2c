"""CPU that the collectives hook adds, over all threads and with export to files running.

    python benchmarks/collectives.py [--quick]

Arms alternate in one job on gloo. A figure is the median over rounds of an arm's CPU time less the control's.
The two bare arms do nothing in Python: they are the floor of each way to see a collective.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import otel_torch
from otel_torch._config.parsers import HOOK_NAMES


@contextlib.contextmanager
def bare_dispatcher():
    operator, key = torch.ops.c10d.allreduce_.default, torch._C.DispatchKey.BackendSelect
    below, library = torch._C._dispatch_keyset_full_after(key), torch.library.Library("c10d", "IMPL")
    library.impl(
        operator, lambda keys, *args: operator.redispatch(keys & below, *args), key.name, with_keyset=True
    )
    yield
    library._destroy()


@contextlib.contextmanager
def bare_group_hooks():
    group = dist.group.WORLD
    group.register_pre_hook(0, lambda call: call.input_tensors)
    group.register_post_hook(0, lambda call: call.work)
    yield
    group.unregister_pre_hook(0)
    group.unregister_post_hook(0)


@contextlib.contextmanager
def instrumented(skip):
    otel_torch.instrument(skip=skip)
    yield
    otel_torch.uninstrument()


def cpu_us(work, arm, calls):
    with arm():
        for _ in range(5):
            work()
        otel_torch.flush(60)
        began = time.process_time()
        for _ in range(calls):
            work()
        otel_torch.flush(60)
        return (time.process_time() - began) / calls * 1e6


def compare(title, work, arms, rounds, calls):
    """The first arm is the control."""
    times = [[cpu_us(work, arm, calls) for arm in arms.values()] for _ in range(rounds)]
    if dist.get_rank() == 0:
        print(f"{title}: {statistics.median(row[0] for row in times):.0f} µs with {next(iter(arms))}")
        for index, name in list(enumerate(arms))[1:]:
            low, middle, high = statistics.quantiles([row[index] - row[0] for row in times])
            print(f"  {name:22} {middle:+6.0f} µs  (quartiles {low:+.0f} to {high:+.0f})", flush=True)


def run_rank(rank, world_size, directory, rounds, calls):
    torch.set_num_threads(1)
    store = f"file://{directory}/store{world_size}"
    dist.init_process_group("gloo", store, rank=rank, world_size=world_size)
    otel_torch.configure(directory=directory, print_summary=False)
    x = torch.ones(4, 16)
    if world_size == 1:
        arms = {"no hook": contextlib.nullcontext, "bare dispatcher kernel": bare_dispatcher}
        if hasattr(dist.ProcessGroup, "register_pre_hook"):
            arms["bare group hooks"] = bare_group_hooks
        arms["otel-torch"] = lambda: instrumented(set(HOOK_NAMES) - {"collectives"})

        def ten_calls():
            with otel_torch.span("parent"):
                for _ in range(10):
                    dist.all_reduce(x)

        compare("Ten all-reduces on one rank", ten_calls, arms, rounds, calls)
    else:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

        def step():
            model(x).sum().backward()
            optimizer.step()

        arms = {
            "the other hooks": lambda: instrumented({"collectives"}),
            "all hooks": lambda: instrumented(()),
        }
        compare("A DDP step on two ranks", step, arms, rounds, calls)
    dist.monitored_barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    rounds, calls = (2, 5) if parser.parse_args().quick else (15, 100)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as directory:
        for world_size in (1, 2):
            mp.start_processes(
                run_rank, (world_size, directory, rounds, calls), world_size, start_method="fork"
            )


if __name__ == "__main__":
    main()
