"""The thread that sends pending requests to the backend, and logs outages.

It is the only thread of ours that waits on the network, so spans still reach the spool while a backend hangs.
Other threads only set its events and `quiet`.
"""

from __future__ import annotations

import logging
import time
from collections import Counter

from otel_torch._common.faults import logger, report_fault, warn_once
from otel_torch._common.waiting import Event
from otel_torch._export.counters import DELIVERED, Dropped
from otel_torch._export.otlp.client import Client, Outcome, RetryableError
from otel_torch._export.otlp.pending import PendingRequests
from otel_torch._export.threads import seconds_until, start_thread

# How often to look for spool files that other processes of this rank have left.
_ADOPT_EVERY_S = 2.0
# Later outages are logged at INFO, so that a backend that comes and goes cannot flood the log.
_MAX_OUTAGE_WARNINGS = 5
# During a flush or shutdown, backoffs are this many times shorter.
_FLUSH_SPEEDUP = 8


class OtlpSender:
    def __init__(self, client: Client, pending: PendingRequests) -> None:
        self._client = client
        self._pending = pending
        self._woken = Event()
        self._closing = Event()
        self.flushing = Event()
        self.stopped = Event()
        self.quiet = False  # True logs outages at INFO
        self.retry_not_before = 0.0  # the time that the server last asked us to wait for
        self._tried_while_closing = False
        self._adopt_at = 0.0
        self._outages = 0
        self._in_outage = False
        self._warned_states: set[str] = set()
        self._thread = start_thread("otlp-sender", self._run)
        if not self._thread:
            self.stopped.set()

    def wake(self) -> None:
        self._woken.set()

    def begin_close(self) -> None:
        """From now on, give up on a backend that does not answer."""
        self._closing.set()
        self.flushing.set()
        self.wake()

    def stop(self) -> None:
        self.stopped.set()
        self.begin_close()

    def join(self, deadline: float) -> None:
        if self._thread:
            self._thread.join(seconds_until(deadline))

    def _run(self) -> None:
        while self._woken.wait() and not self.stopped.is_set():
            self._woken.clear()
            try:
                while not self.stopped.is_set() and self._send_next():
                    pass
            except Exception:
                report_fault("sending spans by OTLP")
        self._client.close()

    def _send_next(self) -> bool:
        """Send the oldest pending requests as one. Returns False if there were none, or if we gave up."""
        if not (requests := self._pending.take(2 * self._client.request_size)):
            return False
        # Protobuf messages laid end to end are one message.
        content = b"".join([request.content for request in requests])
        spans = sum(request.spans for request in requests)
        try:
            outcome = self._client.deliver(content, spans, self._wait_to_retry)
        except Exception:
            self._pending.complete(requests, Counter({Dropped.FAULT: spans}))
            raise
        if outcome is None:
            self.stop()
            return False
        self._log_outcome(outcome)
        self._pending.complete(requests, outcome.counts)
        if time.monotonic() >= self._adopt_at and not self._closing.is_set():
            self._adopt_at = time.monotonic() + _ADOPT_EVERY_S
            self._pending.adopt()
        return True

    def _wait_to_retry(self, error: RetryableError) -> bool:
        if not self._in_outage and not self.stopped.is_set():
            self._in_outage = True
            self._outages += 1
            self._log_outage("cannot deliver to %s (%s); spans are kept and retried", error.problem)
        # A flush shortens our own backoff, but never the wait that the server asked for.
        shortest = max(error.retry_after_s, error.backoff_s / _FLUSH_SPEEDUP)
        if error.answered:
            self.retry_not_before = time.monotonic() + error.retry_after_s
            self.stopped.wait(shortest)
        elif self._tried_while_closing:
            return False
        else:
            self._closing.wait(shortest)
        self.flushing.wait(max(error.backoff_s - shortest, 0))
        self._tried_while_closing = self._closing.is_set()
        return not self.stopped.is_set()

    def _log_outcome(self, outcome: Outcome) -> None:
        if self._in_outage:
            self._in_outage = False
            self._log_outage("%s answers again; sending the spans that were kept")
        for state, problem in outcome.problems.items():
            # Once for each state, because the server's message may differ every time.
            if state not in self._warned_states:
                self._warned_states.add(state)
                did = (
                    "accepted spans with a warning"
                    if state == DELIVERED
                    else "rejected spans, which are dropped"
                )
                warn_once("%s %s (%s)", self._client.endpoint.url, did, problem)

    def _log_outage(self, message: str, *arguments: object) -> None:
        level = logging.INFO if self.quiet or self._outages > _MAX_OUTAGE_WARNINGS else logging.WARNING
        logger.log(level, f"otel-torch: {message}", self._client.endpoint.url, *arguments)
