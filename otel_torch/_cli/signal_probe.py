"""Tells a signal that was sent to us alone from one sent to our whole process group or job.

The signal itself does not say. So we fork an idle process into our group, and ask whether it got one too.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterable

# A scheduler signals a job's processes one after another.
_DELIVERY_S = 0.05


class GroupSignalProbe:
    def __init__(self, signals: Iterable[int]) -> None:
        questions, self._questions = os.pipe()
        self._answers, answers = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.close(self._questions)
                _answer(questions, answers)
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(questions)
        os.close(answers)

    def __enter__(self) -> GroupSignalProbe:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._questions)
        os.close(self._answers)
        os.waitpid(self._pid, 0)

    def also_got(self, number: int) -> bool:
        # Another signal's handler would take this one's answer.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            os.write(self._questions, bytes([number]))
            return os.read(self._answers, 1) == b"\1"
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
