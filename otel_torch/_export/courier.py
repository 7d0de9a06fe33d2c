"""The thread that carries requests from the outbox to the backend, and reports outages.

It is the only thread of ours that waits on the network, so a hung backend never keeps spans from the spool.
Other threads only set its events and `quiet`.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter

from otel_torch._export.client import Client, Outcome, Setback
from otel_torch._export.ledger import DELIVERED, Dropped
from otel_torch._export.outbox import Outbox
from otel_torch._export.sink import seconds_until, start_thread
from otel_torch._faults import logger, report_fault, warn_once
from otel_torch._pacing import Pacer

_ADOPT_EVERY_S = 2.0
# Later outages are logged at INFO, so that a backend that comes and goes cannot flood the log.
_OUTAGES_WARNED_OF = 5
# While somebody waits for delivery, backoffs are this much shorter.
_HASTE = 8


class Courier:
    def __init__(self, client: Client, outbox: Outbox) -> None:
        self._client = client
        self._outbox = outbox
        self._pacer = Pacer()
        self._called = threading.Event()
        self._closing = threading.Event()
        self.awaited = threading.Event()
        self.stopped = threading.Event()
        self.quiet = False  # about outages
        self.resting_until = 0.0  # as the server asked
        self._had_last_try = False
        self._adopt_at = 0.0
        self._outages = 0
        self._away = False
        self._problems_said: set[str] = set()
        self._thread = start_thread("otlp-courier", self._run)
        if not self._thread:
            self.stopped.set()

    def call(self) -> None:
        self._called.set()

    def finish(self) -> None:
        """From now on, give up on a backend that does not answer."""
        self._closing.set()
        self.awaited.set()
        self.call()

    def stop(self) -> None:
        self.stopped.set()
        self.finish()

    def join(self, deadline: float) -> None:
        if self._thread:
            self._thread.join(seconds_until(deadline))

    def _run(self) -> None:
        while self._called.wait() and not self.stopped.is_set():
            self._called.clear()
            self._pacer.restart()
            try:
                while not self.stopped.is_set() and self._carry():
                    pass
            except Exception:
                report_fault("sending spans by OTLP")
        self._client.close()

    def _carry(self) -> bool:
        if not (parcels := self._outbox.take(2 * self._client.request_size)):
            return False
        # Protobuf messages laid end to end are one message.
        request = b"".join([parcel.request for parcel in parcels])
        spans = sum(parcel.spans for parcel in parcels)
        try:
            outcome = self._client.deliver(request, spans, self._wait)
        except Exception:
            self._outbox.settle(parcels, Counter({Dropped.FAULT: spans}))
            raise
        if outcome is None:
            self.stop()
            return False
        self._report(outcome)
        self._outbox.settle(parcels, outcome.places)
        if time.monotonic() >= self._adopt_at and not self._closing.is_set():
            self._adopt_at = time.monotonic() + _ADOPT_EVERY_S
            self._pacer.restart()
            self._outbox.adopt(self._pacer)
        return True

    def _wait(self, setback: Setback) -> bool:
        if not self._away and not self.stopped.is_set():
            self._away = True
            self._outages += 1
            self._log("cannot deliver to %s (%s); spans are kept and retried", setback.problem)
        least = max(setback.least_s, setback.backoff_s / _HASTE)
        if setback.answered:
            self.resting_until = time.monotonic() + setback.least_s
            self.stopped.wait(least)
        elif self._had_last_try:
            return False
        else:
            self._closing.wait(least)
        self.awaited.wait(max(setback.backoff_s - least, 0))
        self._had_last_try = self._closing.is_set()
        return not self.stopped.is_set()

    def _report(self, outcome: Outcome) -> None:
        if self._away:
            self._away = False
            self._log("%s answers again; sending the spans that were kept")
        for place, problem in outcome.problems.items():
            # Once for each kind: the server's words may differ every time.
            if place not in self._problems_said:
                self._problems_said.add(place)
                did = (
                    "accepted spans with a warning"
                    if place == DELIVERED
                    else "rejected spans, which are dropped"
                )
                warn_once("%s %s (%s)", self._client.endpoint.url, did, problem)

    def _log(self, message: str, *arguments: object) -> None:
        level = logging.INFO if self.quiet or self._outages > _OUTAGES_WARNED_OF else logging.WARNING
        logger.log(level, f"otel-torch: {message}", self._client.endpoint.url, *arguments)
