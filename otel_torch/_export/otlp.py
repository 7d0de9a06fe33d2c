"""The OTLP destination. Its lane's thread encodes and spools; the courier's thread sends."""

from __future__ import annotations

import multiprocessing
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from otel_torch._export.client import Client
from otel_torch._export.courier import Courier
from otel_torch._export.endpoint import GRPC, TRACES_PATH, Endpoint
from otel_torch._export.ledger import SPOOLED, WAITING, Ledger
from otel_torch._export.limits import Limits
from otel_torch._export.outbox import Outbox
from otel_torch._export.protobuf_encoder import ProtobufEncoder
from otel_torch._export.sink import Fate, Sink, seconds_until
from otel_torch._export.spool import Spool
from otel_torch._faults import warn_once
from otel_torch._finished import Batch
from otel_torch._names import Kind
from otel_torch._pacing import Pacer

# The end of a deadline that is kept for writing the spool: this part of it, and no more than these seconds.
_SPOOLING_PART, _SPOOLING_S = 0.3, 1.0
# The training loop waits for loader workers to exit, every epoch. So once its rank has found the backend
# away, a worker hardly waits for it. The rank sends what the worker spooled.
_WORKER_PATIENCE_S = 0.05
_POLL_S = 0.02


class OtlpSink(Sink):
    name = "otlp"
    # gRPC cannot be used in a fork of a process that has used it. Such a child spools, and its parent sends.
    _grpc_parents_spool: Path | None = None

    def __init__(
        self, endpoint: Endpoint, directory: Path, max_disk: int, limits: Limits, ledger: Ledger
    ) -> None:
        self.endpoint = endpoint
        self._ledger = ledger
        self._encoder = ProtobufEncoder(limits)
        self._client = Client(endpoint)
        self._outbox = Outbox(Spool(directory, max_disk, ledger), ledger)
        self._pacer = Pacer()
        # A daemon that runs no steps, as a loader's worker is, leaves outages to its rank.
        self._worker = multiprocessing.current_process().daemon
        only_spools = endpoint.protocol == GRPC and OtlpSink._grpc_parents_spool is not None
        self._courier = None if only_spools else Courier(self._client, self._outbox)

    @property
    def full(self) -> bool:
        return self._outbox.full

    def write(self, batches: Sequence[Batch], pacer: Pacer) -> Iterator[Fate]:
        self._pacer = pacer
        if self._worker and any(
            span.site.kind == Kind.RANK for batch in batches for span in batch.spans[-2:]
        ):
            self._worker = False
        if self._courier:
            self._courier.quiet = self._worker
        for document in self._encoder.documents(batches, self._client.request_size, pacer):
            self._outbox.add(document)
            yield document.spans, WAITING
        if self._courier:
            self._courier.call()
        else:
            self._outbox.hand_over(pacer)

    def tend(self) -> float | None:
        return self._outbox.spool_overdue(self._pacer)

    def flush(self) -> None:
        if self._courier:
            self._outbox.adopt(self._pacer)
            self._courier.call()

    def wait(self, deadline: float) -> None:
        if self._courier and not self._courier.stopped.is_set():
            self._courier.awaited.set()
            self._outbox.emptied.wait(seconds_until(deadline))
            self._courier.awaited.clear()

    def close(self, deadline: float) -> None:
        if self._courier:
            left = seconds_until(deadline)
            patience = left - min(left * _SPOOLING_PART, _SPOOLING_S)
            if not self._worker:
                self._outbox.adopt(self._pacer)
            elif self._outbox.rank_is_spooling(self._pacer):
                patience = min(patience, _WORKER_PATIENCE_S)
            self._let_finish(self._courier, time.monotonic() + patience)
        someone_follows = (
            self._worker if self._courier else self._outbox.folder == OtlpSink._grpc_parents_spool
        )
        if self._outbox.close(self._pacer) and not someone_follows:
            spooled = self._ledger.counts()[SPOOLED] or "some"
            warn_once(
                "%s spans were not delivered and are spooled; to send them: %s", spooled, self._command()
            )

    def abandon(self) -> None:
        if self.endpoint.protocol == GRPC and self._outbox.folder:
            OtlpSink._grpc_parents_spool = self._outbox.folder
        self._client.transport.abandon()

    def _let_finish(self, courier: Courier, deadline: float) -> None:
        courier.finish()
        while not courier.stopped.is_set() and (left := seconds_until(deadline)):
            if self._outbox.emptied.wait(min(left, _POLL_S)) or courier.resting_until > deadline:
                break
            self.tend()
        courier.stop()
        # With requests left, the courier may be inside one that hangs.
        if self._outbox.emptied.is_set():
            courier.join(deadline)

    def _command(self) -> str:
        endpoint = self.endpoint
        words = ["otel-torch", "send", str(self._outbox.folder)]
        if endpoint.protocol == GRPC:
            words += ["--endpoint", endpoint.url, "--protocol", GRPC]
        elif endpoint.path.endswith(TRACES_PATH):  # only the standard variable can give another path
            words += ["--endpoint", endpoint.url]
        return shlex.join(words)
