"""w0 sends contexts of all kinds through pools of one thread, so that anything left on a thread shows."""

import pickle
import threading

import torch
from opentelemetry import baggage, context, propagate, trace
from opentelemetry.sdk.trace import TracerProvider
from torch.distributed import rpc

import otel_torch
from tests.hooks.rpc import workers

CONCURRENT = 1000
gate = torch.futures.Future()


def mark(name):
    with otel_torch.span(name):
        return name


def look():
    carrier = {}
    propagate.inject(carrier)
    mark("looked")
    return carrier


def numbered(number):
    trace.get_current_span().set_attribute("number", number)
    return number


@rpc.functions.async_execution
def relay(number):
    numbered(number)

    def after(future):
        with otel_torch.span("after", {"number": number}):
            return future.value()

    return rpc.rpc_async("w2", numbered, args=(number,)).then(after)


@rpc.functions.async_execution
def bounce(hops):
    if not hops:
        return rpc.rpc_async("w0", look)
    return rpc.rpc_async(f"w{1 + hops % 2}", bounce, args=(hops - 1,))


@rpc.functions.async_execution
def wait_at_gate():
    return gate.then(lambda _: mark("let through"))


def open_gate():
    gate.set_result(None)
    mark("opened")


@rpc.functions.async_execution
def with_application_span():
    with TracerProvider().get_tracer("application").start_as_current_span("theirs"):
        return rpc.rpc_async("w0", mark, args=("beyond theirs",))


def send_raw(trailer):
    """As a caller of another version might: the request, then whatever it likes."""
    payload, tensors = rpc.internal.serialize(rpc.internal.PythonUDF(mark, ("raw",), {}))
    send = torch._C._distributed_rpc._invoke_rpc_python_udf
    return send(rpc.get_worker_info("w1"), payload + trailer, tensors, 100.0, False).wait()


def framed(body):
    return body + len(body).to_bytes(4, "big") + b"otel-torch/1"


class StrictPickler:
    def serialize(self, request):
        return pickle.dumps(request), []


def under(carrier, function, *args):
    token = context.attach(propagate.extract(carrier))
    try:
        return rpc.rpc_sync("w1", function, args=args)
    finally:
        context.detach(token)


def call_concurrently():
    futures = []

    def call(numbers):
        for number in numbers:
            with otel_torch.span("request", {"number": number}):
                futures.append(rpc.rpc_async("w1", relay, args=(number,)))

    threads = [threading.Thread(target=call, args=(range(first, CONCURRENT, 4),)) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sorted(torch.futures.wait_all(futures))


def lead():
    found = {"numbers": call_concurrently()}
    called_back = threading.Event()
    with otel_torch.span("waiter"):
        waiting = rpc.rpc_async("w1", wait_at_gate)
        chained = waiting.then(lambda _: mark("then")).then(lambda _: mark("then again"))
        waiting.add_done_callback(lambda _: (mark("done"), called_back.set()))
    with otel_torch.span("opener"):
        rpc.rpc_sync("w1", open_gate)
    chained.wait()
    called_back.wait()

    parent = f"00-{'a' * 32}-{'b' * 16}"
    found["w3c"] = under({"traceparent": f"{parent}-01", "tracestate": "v=1", "baggage": "who=me"}, bounce, 1)
    found["next"] = rpc.rpc_sync("w1", look)
    found["unsampled"] = under({"traceparent": f"00-{'c' * 32}-{'b' * 16}-00"}, bounce, 1)
    token = context.attach(baggage.set_baggage("large", "x" * 100_000))
    found["large baggage"] = rpc.rpc_sync("w1", look)
    context.detach(token)
    with otel_torch.span("deep"):
        rpc.rpc_sync("w1", bounce, args=(40,))
    rpc.rpc_sync("w1", with_application_span)

    good, call = f"{parent}-01".encode(), b'["rpc_sync","mark","w0","w1",%b,%b]'
    bodies = [b"", b"\xff" * 80, good, good + b"[" * 30_000, good + b"7", good + b'[[1,2],"",""]']
    bodies += [
        good + b'[%b,"",""]' % (call % rest) for rest in ((b'""', b"-1"), (b'"%b"' % (b"x" * 2000), b"1"))
    ]
    bodies += [good + b'[%b,"","%b"]' % (call % (b'""', b"0"), b"x" * 100_000)]
    bodies += [b"00-%b-%b-01" % (b"0" * 32, b"0" * 16) + b'[%b,"",""]' % (call % (b'""', b"0"))]
    found["raw"] = [send_raw(trailer) for trailer in (*map(framed, bodies), b"\xff" * 4 + b"otel-torch/1")]
    with otel_torch.span("own pickler"), rpc.api._use_rpc_pickler(StrictPickler()):
        rpc.rpc_sync("w1", numbered, args=(-1,))

    rpc.rpc_sync("w2", otel_torch.shutdown, args=(100,))
    with otel_torch.span("tracing off"):
        found["tracing off"] = rpc.rpc_sync("w2", mark, args=("unseen",))
    rpc.rpc_sync("w1", otel_torch.uninstrument)
    with otel_torch.span("hooks off"):
        found["hooks off"] = rpc.rpc_sync("w1", numbered, args=(-2,))
    return found


if __name__ == "__main__":
    otel_torch.instrument()
    workers.join(threads=1)
    found = lead() if workers.rank() == 0 else None
    workers.leave(found)
    assert otel_torch.flush(100)
