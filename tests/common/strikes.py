"""Sends SIGTERM at the start of one chosen call, which is a place where Python looks for signals."""

import signal
import sys


class Strike:
    def __init__(self, call, first):
        """It counts distinct calls, from the first of the function named `first`."""
        self._call, self._first, self._seen = call, first, set()

    @property
    def has_struck(self):
        return len(self._seen) > self._call

    def arm(self):
        sys.setprofile(self._count)

    def _count(self, frame, event, _):
        if event == "call" and (self._seen or frame.f_code.co_name == self._first):
            caller = frame.f_back
            self._seen.add((frame.f_code, caller and (caller.f_code, caller.f_lasti)))
            if self.has_struck:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGTERM)
