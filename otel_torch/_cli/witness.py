"""Tells a signal that was sent to us alone from one sent to our whole process group or job.

The signal itself does not say. So an idle process stands beside us, and is asked whether it got one too.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterable

# A scheduler signals a job's processes one after another.
_DELIVERY_S = 0.05


class Witness:
    def __init__(self, signals: Iterable[int]) -> None:
        questions, self._ask = os.pipe()
        self._hear, answers = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.close(self._ask)
                _answer(questions, answers)
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(questions)
        os.close(answers)

    def __enter__(self) -> Witness:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._ask)
        os.close(self._hear)
        os.waitpid(self._pid, 0)

    def also_got(self, number: int) -> bool:
        # Another signal's handler would take this one's answer.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            os.write(self._ask, bytes([number]))
            return os.read(self._hear, 1) == b"\1"
        except OSError:
            return False
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _answer(questions: int, answers: int) -> None:
    while question := os.read(questions, 1):
        time.sleep(_DELIVERY_S)
        if got := question[0] in signal.sigpending():
            signal.sigwait([question[0]])
        os.write(answers, bytes([got]))
