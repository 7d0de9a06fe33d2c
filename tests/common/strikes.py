"""Sends SIGTERM at one chosen place of those where Python looks for signals.

It looks as a Python function begins, and as a C function returns.
"""

import signal
import sys


class Strike:
    def __init__(self, place, first):
        """It counts distinct places, from the first call of the function named `first`."""
        self._place, self._first, self._seen = place, first, set()

    @property
    def has_struck(self):
        return len(self._seen) > self._place

    def arm(self):
        sys.setprofile(self._count)

    def _count(self, frame, event, _):
        if event in ("call", "c_return") and (self._seen or frame.f_code.co_name == self._first):
            self._seen.add(tuple((each.f_code, each.f_lasti) for each in (frame, frame.f_back) if each))
            if self.has_struck:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGTERM)
