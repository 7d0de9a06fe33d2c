"""w0 makes every kind of call, each under a span of the case's name. The argument says who is traced."""

import contextlib
import functools
import os
import sys
import threading

import torch
from torch import nn
from torch.distributed import autograd as dist_autograd
from torch.distributed import rpc
from torch.distributed.autograd import backward as imported_backward
from torch.distributed.nn import RemoteModule
from torch.distributed.nn.api.remote_module import _RemoteModule
from torch.distributed.nn.jit import instantiator
from torch.distributed.rpc import remote, rpc_async, rpc_sync

from tests.hooks.rpc import workers

ONES = torch.ones(2)
released = threading.Event()


def add(x, y=1):
    return x + y


def fail():
    raise KeyError("no such row")


def wait_for_release():
    released.wait()


def release():
    released.set()


@rpc.functions.async_execution
def pass_on(function, *args):
    return rpc_async("w2", function, args=args)


@rpc.functions.async_execution
def fail_later():
    future = torch.futures.Future()
    future.set_exception(ValueError("later"))
    return future


class Counter:
    def __init__(self, start):
        self.start = start

    def plus(self, amount):
        return self.start + amount

    @rpc.functions.async_execution
    def plus_elsewhere(self, amount):
        return rpc_async("w2", add, args=(self.start, amount))


class Doubler(nn.Module):
    def forward(self, x):
        return x * 2


def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


class Doubling(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pass


scripted = doubled
if workers.HAS_TORCHSCRIPT:
    scripted, Doubling = torch.jit.script(doubled), torch.jit.interface(Doubling)


def proxy(kind, method="plus"):
    return getattr(getattr(remote("w1", Counter, args=(10,)), kind)(), method)(1)


def remote_module():
    with torch.no_grad():
        module = RemoteModule("w1/cpu", Doubler)
        return module(ONES), module.forward_async(ONES).wait()


def scripted_module():
    # Where torch writes its templates to a temporary folder, an earlier job's exit has removed it.
    os.makedirs(getattr(instantiator, "INSTANTIATED_TEMPLATE_DIR_PATH", "."), exist_ok=True)
    made = _RemoteModule("w1/cpu", Doubler, _module_interface_cls=Doubling)
    return made.forward(ONES)


def timeout():
    try:
        return rpc_sync("w1", wait_for_release, timeout=0.2)
    finally:
        rpc_sync("w1", release)


def gradient():
    x = ONES.clone().requires_grad_()
    with dist_autograd.context() as context:
        imported_backward(context, [rpc_sync("w1", scripted, args=(x,)).sum()])
        return dist_autograd.get_gradients(context)[x]


def script_a_backward():
    @torch.jit.script
    def run(context: int, loss: torch.Tensor):
        dist_autograd.backward(context, [loss])

    return "aten::dist_backward" in str(run.graph)


CASES = {
    "sync": lambda: rpc_sync("w1", add, args=(ONES,), kwargs={"y": 2}),
    "async": lambda: rpc_async(1, add, args=(ONES,)).wait(),
    "remote": lambda: remote("w1", add, args=(ONES,)).to_here(),
    "to self": lambda: (rpc_sync("w0", add, args=(1,)), remote("w0", add, args=(2,)).to_here(timeout=100)),
    "partial": lambda: rpc_sync("w1", functools.partial(add, 5)),
    "nested": lambda: rpc_sync("w1", pass_on, args=(add, 1)),
    "builtin": lambda: (
        rpc_sync("w1", torch.add, args=(ONES, 1)),
        remote("w1", torch.mul, (ONES, 3)).to_here(),
    ),
    "script": lambda: (
        rpc_async("w1", scripted, args=(ONES,)).wait(),
        remote("w1", scripted, (ONES,)).to_here(),
    ),
    "sync proxy": lambda: proxy("rpc_sync"),
    "async proxy": lambda: proxy("rpc_async").wait(),
    "remote proxy": lambda: proxy("remote").to_here(),
    "nested proxy": lambda: proxy("rpc_sync", "plus_elsewhere"),
    "module": remote_module,
    "scripted module": scripted_module,
    "raises": lambda: rpc_sync("w1", fail),
    "raises async": lambda: rpc_async("w1", fail).wait(),
    "raises nested": lambda: rpc_sync("w1", pass_on, args=(fail,)),
    "raises remote": lambda: remote("w1", fail).to_here(),
    "raises later": lambda: rpc_sync("w1", fail_later),
    "not sent": lambda: rpc_sync("w1", torch.add, args=("no tensor",)),
    "timeout": timeout,
    "script a backward": script_a_backward,
    "gradient": gradient,
}


def outcome(case):
    try:
        return repr(case())
    except Exception as error:
        # Each job has a folder of its own, and torch's C++ adds its frames' addresses. It also adds the stack
        # of whichever thread first found a future failed, which is a race with or without us.
        text = str(error).partition("Exception raised from")[0].partition("\n\nAt:\n")[0]
        return f"{type(error).__name__}: {text}"


if __name__ == "__main__":
    traced = str(workers.rank()) in sys.argv[1]
    if traced:
        import otel_torch

        otel_torch.instrument()
    workers.join()
    outcomes = {}
    for name, case in CASES.items() if workers.rank() == 0 else ():
        if "script" in name and not workers.HAS_TORCHSCRIPT:
            continue
        with otel_torch.span(name) if traced else contextlib.nullcontext():
            outcomes[name] = outcome(case)
    assert traced or "otel_torch" not in sys.modules
    workers.leave(outcomes)
