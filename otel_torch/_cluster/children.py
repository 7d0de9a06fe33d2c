"""Saves the spans of `multiprocessing` children, most of which end without running `atexit` handlers.

Forked children leave through `os._exit`, so they need a finalizer of `multiprocessing`'s own. A pool's
workers are killed with SIGTERM when its `with` block ends. We install no signal handler, and saving after
every task would slow the tasks. So each traced worker listens on a socket, and the pool asks its workers to
stop tracing just before it kills them. The sockets are in Linux's abstract namespace and leave no file.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import multiprocessing
import multiprocessing.util
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from otel_torch._cluster.identity import is_starting_child
from otel_torch._common.faults import report_fault, warn_once
from otel_torch._common.imports import when_imported

_WORKER_TIMEOUT_S = 2.0
# Only a worker that cannot run Python at all takes longer than its own timeout.
_POOL_TIMEOUT_S = _WORKER_TIMEOUT_S + 0.5
_CREDENTIALS = struct.Struct("iII")  # process, user and group ids


def hook_child_exit(at_exit: Callable[[], None], shutdown: Callable[[float], object]) -> None:
    """Call once in each process that traces. It does nothing unless `multiprocessing` started the process."""
    finalize = functools.partial(multiprocessing.util.Finalize, None, exitpriority=0)
    if is_starting_child():
        # The child is still importing the script. It will forget its finalizers before it runs its target.
        multiprocessing.util.register_after_fork(at_exit, finalize)
    elif multiprocessing.parent_process() is not None:
        finalize(at_exit)
    if _may_be_pool_worker():
        with contextlib.suppress(OSError, RuntimeError):
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(_address(os.getpid()))
            listener.listen()
            name = "otel-torch-pool-worker"
            threading.Thread(target=_serve, args=(listener, shutdown), name=name, daemon=True).start()


@functools.cache
def hook_pools() -> None:
    """Make the pools that are created from now on ask their workers to stop tracing before they kill them."""
    when_imported("multiprocessing.pool", _wrap_terminate)


def _wrap_terminate(module: Any) -> None:
    """`terminate()`, the end of a `with` block, garbage collection and exit all go through this method."""
    try:
        terminate = module.Pool._terminate_pool.__func__
    except AttributeError:
        warn_once("on this version of Python, a pool that is terminated loses its workers' last spans")
        return

    @functools.wraps(terminate)
    def wrapper(cls: type, *args: Any) -> None:
        try:
            _taskqueue, _inqueue, _outqueue, workers = args[:4]
            # A `ThreadPool`'s workers have no process id.
            _stop_tracing_in([worker.pid for worker in list(workers) if getattr(worker, "pid", None)])
        except Exception:
            report_fault("saving the spans of a pool's workers")
        finally:
            terminate(cls, *args)

    module.Pool._terminate_pool = classmethod(wrapper)


def _stop_tracing_in(pids: Iterable[int]) -> None:
    """Ask all the workers first, so that they save at the same time."""
    deadline = time.monotonic() + _POOL_TIMEOUT_S
    with contextlib.ExitStack() as sockets:
        asked = []
        for pid in pids:
            # A worker that has traced nothing does not listen.
            with contextlib.suppress(OSError):
                connection = sockets.enter_context(socket.socket(socket.AF_UNIX))
                connection.setblocking(False)
                connection.connect(_address(pid))
                asked.append(connection)
        for connection in asked:
            with contextlib.suppress(OSError):
                connection.settimeout(max(deadline - time.monotonic(), 0))
                connection.recv(1)


def _serve(listener: socket.socket, shutdown: Callable[[float], object]) -> None:
    listener.settimeout(None)  # the application may have set a default
    with listener, contextlib.suppress(OSError):
        while True:
            with listener.accept()[0] as connection:
                # Any user can connect to an abstract socket.
                peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
                    shutdown(_WORKER_TIMEOUT_S)
                    connection.send(b"\1", socket.MSG_NOSIGNAL)


def _may_be_pool_worker() -> bool:
    """A child that is still importing the script does not know its target yet."""
    target = getattr(multiprocessing.current_process(), "_target", None)
    return is_starting_child() or getattr(target, "__module__", None) == "multiprocessing.pool"


def _address(pid: int) -> str:
    """Containers may share addresses and repeat process ids, but only one job's processes share this key."""
    job = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:16]
    return f"\0otel-torch-{job}-{pid}"
