"""The OTLP destination. The worker's thread encodes and spools, and the sender's thread sends."""

from __future__ import annotations

import multiprocessing
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from otel_torch._common.faults import warn_once
from otel_torch._common.names import Kind
from otel_torch._common.pacing import Pacer
from otel_torch._common.spans import Batch
from otel_torch._common.status_file import Status
from otel_torch._export.counters import SPOOLED, WAITING, ExportCounters
from otel_torch._export.encoding.limits import Limits
from otel_torch._export.encoding.protobuf_encoder import ProtobufEncoder
from otel_torch._export.otlp.client import Client
from otel_torch._export.otlp.endpoint import GRPC, TRACES_PATH, Endpoint
from otel_torch._export.otlp.pending import PendingRequests
from otel_torch._export.otlp.sender import OtlpSender
from otel_torch._export.otlp.statuses import send_statuses
from otel_torch._export.sink import ExportResult, Sink
from otel_torch._export.spool import Spool
from otel_torch._export.threads import seconds_until

# At shutdown, this share of the time left is kept for writing the spool, but no more than these seconds.
_SPOOLING_SHARE, _SPOOLING_S = 0.3, 1.0
# The training loop waits for loader workers to exit, every epoch. So when its rank has found the backend
# down, such a helper process waits only this long before it spools. The rank sends its spool later.
_HELPER_TIMEOUT_S = 0.05
_POLL_S = 0.02


class OtlpSink(Sink):
    name = "otlp"
    # gRPC cannot be used in a fork of a process that has used it. Such a child spools, and its parent sends.
    # In such a child, this is the parent's spool folder.
    _grpc_parents_spool: Path | None = None

    def __init__(
        self, endpoint: Endpoint, directory: Path, max_disk: int, limits: Limits, counters: ExportCounters
    ) -> None:
        self.endpoint = endpoint
        self._counters = counters
        self._encoder = ProtobufEncoder(limits)
        self._client = Client(endpoint)
        self._pending = PendingRequests(Spool(directory, max_disk, counters), counters)
        # A daemon process that runs no steps, such as a loader's worker. Its rank reports outages for it.
        self._is_helper = multiprocessing.current_process().daemon
        only_spools = endpoint.protocol == GRPC and OtlpSink._grpc_parents_spool is not None
        self._sender = None if only_spools else OtlpSender(self._client, self._pending)

    @property
    def full(self) -> bool:
        return self._pending.full

    def write(self, batches: Sequence[Batch], pacer: Pacer) -> Iterator[ExportResult]:
        self._is_helper = self._is_helper and not any(map(_ends_a_step, batches))
        for document in self._encoder.documents(batches, self._client.request_size, pacer):
            self._pending.add(document)
            yield ExportResult(document.spans, WAITING)
        if self._sender:
            self._sender.quiet = self._is_helper
            self._sender.wake()
        else:
            self._pending.release()

    def poll(self) -> float | None:
        return self._pending.spool_overdue()

    def flush(self) -> None:
        if self._sender:
            self._pending.adopt()
            self._sender.wake()

    def wait(self, deadline: float) -> None:
        if self._sender and not self._sender.stopped.is_set():
            self._sender.flushing.set()
            self._pending.emptied.wait(seconds_until(deadline))
            self._sender.flushing.clear()

    def close(self, deadline: float) -> None:
        if self._sender:
            left = seconds_until(deadline)
            timeout = left - min(left * _SPOOLING_SHARE, _SPOOLING_S)
            if not self._is_helper:
                self._pending.adopt()
            elif self._pending.rank_is_spooling():
                timeout = min(timeout, _HELPER_TIMEOUT_S)
            self._stop_sender(self._sender, time.monotonic() + timeout)
        parent_will_send = (
            self._is_helper if self._sender else self._pending.folder == OtlpSink._grpc_parents_spool
        )
        if self._pending.close() and not parent_will_send:
            spooled = self._counters.counts()[SPOOLED] or "some"
            warn_once(
                "%s spans were not delivered and are spooled; to send them: %s", spooled, self._send_command()
            )

    def send_status(self, status: Status) -> None:
        """Any thread may call it, also after `close`. With spans in the spool, the backend is away."""
        if self._sender and not self._counters.counts()[SPOOLED]:
            send_statuses(self.endpoint, [status])

    def abandon(self) -> None:
        if self.endpoint.protocol == GRPC and self._pending.folder:
            OtlpSink._grpc_parents_spool = self._pending.folder
        self._client.transport.abandon()

    def _stop_sender(self, sender: OtlpSender, deadline: float) -> None:
        """Let it send what it can by the deadline."""
        sender.begin_close()
        while not sender.stopped.is_set() and (left := seconds_until(deadline)):
            if self._pending.emptied.wait(min(left, _POLL_S)) or sender.retry_not_before > deadline:
                break
            self.poll()
        sender.stop()
        # With requests left, the sender may be inside one that hangs.
        if self._pending.emptied.is_set():
            sender.join(deadline)

    def _send_command(self) -> str:
        endpoint = self.endpoint
        words = ["otel-torch", "send", str(self._pending.folder)]
        if endpoint.protocol == GRPC:
            words += ["--endpoint", endpoint.url, "--protocol", GRPC]
        elif endpoint.path.endswith(TRACES_PATH):  # only the standard variable can give another path
            words += ["--endpoint", endpoint.url]
        return shlex.join(words)


def _ends_a_step(batch: Batch) -> bool:
    """A step's batch ends with the rank's span, or with that and the root."""
    return any(span.template.kind == Kind.RANK for span in batch.spans[-2:])
