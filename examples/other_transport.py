"""Nests spans across processes without torch's RPC, by sending the context with each request."""

import multiprocessing

from opentelemetry import context, propagate

import otel_torch


def call(function, *args):
    with otel_torch.span(f"call {function.__name__}"):
        carrier = {}
        propagate.inject(carrier)
        # Here the transport is a new process. It may as well be a queue, HTTP or Ray.
        worker = multiprocessing.get_context("fork").Process(target=serve, args=(carrier, function, args))
        worker.start()
        worker.join()


def serve(carrier, function, args):
    token = context.attach(propagate.extract(carrier))
    try:
        with otel_torch.span(f"serve {function.__name__}"):
            function(*args)
    finally:
        context.detach(token)


def add(x, y):
    print(x + y)


def relay(x, y):
    call(add, x, y)


otel_torch.configure()
call(relay, 1, 2)
