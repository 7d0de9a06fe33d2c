"""What tracing adds to an empty RPC, and what `ops=True` adds to an operator.

    python benchmarks/rpc.py [--quick] [calls] [operators]

Traced and untraced rounds alternate, and the best of each counts. "CPU" is that of every thread in both
workers, up to a flush to files, so it includes the export and depends less on the machine's load than "wall".
"""

import argparse
import os
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import torch.multiprocessing as mp
from torch import nn
from torch.distributed import rpc

import otel_torch


def empty():
    pass


def switch(on):
    otel_torch.instrument() if on else otel_torch.uninstrument()


def cpu_after_flush():
    assert otel_torch.flush(60)
    return time.process_time()


def both_cpus():
    return rpc.rpc_sync("callee", cpu_after_flush) + cpu_after_flush()


def one_by_one(calls):
    for _ in range(calls):
        rpc.rpc_sync("callee", empty)


def with_futures(calls):
    for _ in range(calls):
        rpc.rpc_async("callee", empty).wait()


def compare(label, plain, traced):
    before, added = min(plain), min(traced) - min(plain)
    print(f"{label:<28}{before * 1e6:9.1f} us  {added * 1e6:+8.1f} us  {added / before:+7.1%}")


def time_calls(make_calls, rounds, calls):
    wall, cpu = {False: [], True: []}, {False: [], True: []}
    for _ in range(rounds):
        for on in (False, True):
            switch(on)
            rpc.rpc_sync("callee", switch, args=(on,))
            cpu_before, began = both_cpus(), time.perf_counter()
            make_calls(calls)
            wall[on].append((time.perf_counter() - began) / calls)
            cpu[on].append((both_cpus() - cpu_before) / calls)
    return wall, cpu


def worker(rank, directory, rounds, calls):
    otel_torch.configure(directory=directory, print_summary=False)
    rpc.init_rpc(("caller", "callee")[rank], rank=rank, world_size=2)
    if rank == 0:
        one_by_one(100)
        for label, make_calls in (("rpc_sync", one_by_one), ("rpc_async", with_futures)):
            wall, cpu = time_calls(make_calls, rounds, calls)
            compare(f"{label}, wall", *wall.values())
            compare(f"{label}, CPU", *cpu.values())
        assert otel_torch.stats()["recorded"] >= 2 * rounds * calls
    rpc.shutdown()


def rpc_calls(directory, quick):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(listener.getsockname()[1]))
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    mp.start_processes(worker, (directory, *((2, 100) if quick else (9, 500))), 2, start_method="fork")


def operators(directory, quick):
    """Training steps of a small transformer, whose operators are short: the worst case."""
    rounds, steps = (2, 3) if quick else (7, 20)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(8, 32, 64)
    otel_torch.configure(directory=directory, print_summary=False)
    own, whole, spans = ({False: [], True: []} for _ in range(3))
    for _ in range(rounds):
        for ops in (False, True):
            otel_torch.instrument(ops=ops)
            before = cpu_after_flush(), time.thread_time(), otel_torch.stats()["recorded"]
            for _ in range(steps):
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            own[ops].append((time.thread_time() - before[1]) / steps)
            whole[ops].append((cpu_after_flush() - before[0]) / steps)
            spans[ops].append((otel_torch.stats()["recorded"] - before[2]) / steps)
    count = statistics.median(spans[True]) - statistics.median(spans[False])
    assert count > 100
    print(f"a step has {count:.0f} operators; for each:")
    for label, times in (("the training thread's CPU", own), ("CPU of all threads", whole)):
        compare(label, *([step / count for step in series] for series in times.values()))
    otel_torch.shutdown()


BENCHMARKS = {"calls": rpc_calls, "operators": operators}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("benchmarks", nargs="*", help=f"of {', '.join(BENCHMARKS)}; by default both")
    arguments = parser.parse_args()
    if unknown := set(arguments.benchmarks) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    print(f"{'':<28}{'untraced':>12}  {'added':>11}", flush=True)
    with tempfile.TemporaryDirectory() as traces:
        for name, benchmark in BENCHMARKS.items():
            if name in (arguments.benchmarks or BENCHMARKS):
                benchmark(traces, arguments.quick)
