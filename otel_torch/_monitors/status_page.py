"""The memory behind a status file.

On a local disk it is the file itself. On a network file system a store to a mapped page can block for
seconds, or raise SIGBUS. Then the page is a local file or plain memory, and a thread copies it to the file.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from otel_torch._common import launched, status_file
from otel_torch._common.faults import logger
from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._common.status_file import SIZE, SLOT_BYTES, Section
from otel_torch._common.waiting import Event

# These overwrite a page in place, so a full disk cannot make a store fail.
_SAFE_TO_MAP = {"ext3", "ext4", "xfs", "tmpfs", "overlay"}
_COPY_EVERY_S = 2.0


class _File:
    """A status file, which moves when the process's run or rank changes."""

    def __init__(self) -> None:
        self.path: Path | None = None

    @property
    def is_lost(self) -> bool:
        """A script may clear its output folder. Only the spans that follow make the folder again."""
        path = self.path
        return path is not None and not os.path.exists(path) and os.path.exists(path.parent)

    def move(self, make_folder: Callable[[], Path], name: str, content: bytes) -> Path | None:
        """The new path, if there is one. The file destination warns of a disk that cannot be written."""
        draft = None
        try:
            if (path := make_folder() / name) == self.path and not self.is_lost:
                return None
            self.remove()
            # A reader must never find it empty.
            draft = path.with_suffix(".new")
            draft.write_bytes(content)
            self.path = draft.rename(path)
        except OSError as error:
            reraise_interrupt()
            logger.debug("cannot write a status file: %s", error)
            _unlink(draft)
            return None
        return path

    def remove(self) -> None:
        path, self.path = self.path, None
        _unlink(path)


class StatusPage:
    def __init__(self, directory: Path | None) -> None:
        """`directory` has the traces, if they go to files."""
        self._memory: mmap.mmap | bytearray = bytearray(status_file.MAGIC.ljust(SIZE, b"\0"))
        self.slots = memoryview(self._memory)[:SLOT_BYTES].cast("q")
        self._name = f"{os.urandom(4).hex()}{status_file.SUFFIX}"
        self._shared = launched.launch_folder() or launched.torchrun_folder()
        self._has_traces, self._maps_traces = directory is not None, _is_safe_to_map(directory)
        self._maps_shared = not self._maps_traces and _is_safe_to_map(self._shared)
        self._mapped, self._copy = _File(), _File()
        self._destination: tuple[Callable[[], Path], str] | None = None
        self._wake, self._is_closed = Event(), False
        self._copier: threading.Thread | None = None
        if not self._maps_traces and (
            self._has_traces or (launched.launch_folder() and not self._maps_shared)
        ):
            self._copier = threading.Thread(target=self._keep_copy, name="otel-torch-status", daemon=True)
            self._copier.start()

    @property
    def path(self) -> Path | None:
        """The file that others read."""
        return self._copy.path or self._mapped.path

    @property
    def is_lost(self) -> bool:
        """Then it must be saved again. The copier sees to its own file, since a look at that may block."""
        return self._mapped.is_lost

    def write(self, section: Section, content: Mapping[str, Any]) -> None:
        self._memory[section.start : section.start + section.size] = section.encode(content)
        if section is status_file.ENDING and self._copier is not None:
            self._wake.set()
            if self._is_closed:
                self._update_copy()  # the process has gone on after `shutdown()`

    def read(self) -> status_file.Status:
        return status_file.parse(bytes(self._memory))

    def save_in(self, make_run_folder: Callable[[], Path], rank: int) -> None:
        """From now on the page is in a file. `slots` may then be a new object."""
        name = f"rank{rank}-{self._name}"
        if self._maps_traces or self._maps_shared:
            self._map(make_run_folder if self._maps_traces else self._make_shared_folder, name)
        self._destination = make_run_folder if self._has_traces else self._make_shared_folder, name
        self._wake.set()

    def close(self, timeout: float, keep: bool) -> None:
        self._is_closed = True
        self._wake.set()
        if self._copier is not None:
            self._copier.join(timeout)
        if not keep:
            self._mapped.remove()
            self._copy.remove()

    def _make_shared_folder(self) -> Path:
        assert self._shared is not None
        self._shared.mkdir(parents=True, exist_ok=True)
        return self._shared

    def _map(self, make_folder: Callable[[], Path], name: str) -> None:
        if (path := self._mapped.move(make_folder, name, bytes(self._memory))) is None:
            return
        try:
            with path.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), SIZE)
        except (OSError, ValueError):
            reraise_interrupt()
            self._mapped.remove()
            return
        memory[:] = self._memory[:]  # other threads may have written since
        self._memory, self.slots = memory, memoryview(memory)[:SLOT_BYTES].cast("q")
        self._tell_launcher()

    def _tell_launcher(self) -> None:
        if self._shared is not None:
            paths = [file.path for file in (self._mapped, self._copy) if file.path is not None]
            launched.report_status_files(self._shared, paths)

    def _keep_copy(self) -> None:
        is_last, tried = False, None
        while not is_last:
            self._wake.wait(_COPY_EVERY_S)
            self._wake.clear()
            is_last = self._is_closed
            if (destination := self._destination) and (destination is not tried or self._copy.is_lost):
                tried = destination
                if self._copy.move(*destination, bytes(self._memory)):
                    self._tell_launcher()
            self._update_copy()

    def _update_copy(self) -> None:
        try:
            if path := self._copy.path:
                status_file.overwrite(path, bytes(self._memory))
        except OSError:
            reraise_interrupt()


def _unlink(path: Path | None) -> None:
    if path is not None:
        with contextlib.suppress(OSError):
            path.unlink()


def _is_safe_to_map(directory: Path | None) -> bool:
    return directory is not None and _file_system(directory) in _SAFE_TO_MAP


def _file_system(directory: Path) -> str:
    try:
        lines = Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    except OSError:
        reraise_interrupt()
        return ""
    mounts = {
        Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), place)): kind
        for _, place, kind, *_ in (line.split(" ") for line in lines)
    }
    directory = Path(os.path.realpath(directory))
    return next((mounts[place] for place in (directory, *directory.parents) if place in mounts), "")
