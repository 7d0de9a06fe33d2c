"""The file in which a process keeps where it is, and at last how it ended.

It has a fixed layout, so that it can be mapped into memory: what a process stored there outlives SIGKILL.
Each slot and each section has one writer. Times in it are on the writer's monotonic clock.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

from otel_torch._common import names
from otel_torch._common.names import Generation, Phase

SUFFIX: Final = ".status"
MAGIC: Final = b"OTSTAT01"
_FORKED_WITHOUT_EXEC = 0x40  # among the kernel's flags for a process
# Files hold an index into this, so new names go at its end.
PHASES: Final = (
    *("", Phase.DATA, Phase.FORWARD, Phase.LOSS, Phase.GRAPH, Phase.BACKWARD, Phase.OPTIMIZER),
    *(
        Phase.ROLLOUT,
        Phase.REWARD,
        Phase.REFERENCE,
        Generation.GENERATE,
        Generation.PREFILL,
        Generation.DECODE,
    ),
)


class Slots(NamedTuple):
    """The 64-bit numbers that follow the magic bytes."""

    # The training thread writes these.
    phase: int  # an index into PHASES, negated once the phase has ended
    phase_start: int
    updates: int
    # The watchdog writes these. The four after these two turn a count of updates into a step's number.
    heartbeat: int
    wall_offset: int
    next_step: int
    next_step_update: int  # the count at that step's first update
    updates_per_step: int
    marks_steps: int  # 1 if `updates` counts `step()` blocks, as they begin
    # The latest reading of host memory, or 0.
    host_bytes: int
    host_limit_bytes: int
    host_free_bytes: int


PHASE, PHASE_START, UPDATES, HEARTBEAT, WALL_OFFSET, NUMBERING = range(1, 7)
MEMORY: Final = NUMBERING + 4
MEMORY_NAMES: Final = (names.HOST_BYTES, names.HOST_LIMIT_BYTES, names.HOST_FREE_BYTES)
_SLOTS = struct.Struct(f"=8s{len(Slots._fields)}q")
SLOT_BYTES: Final = 128


class Section(NamedTuple):
    """A JSON object, padded with zeros."""

    start: int
    size: int

    def encode(self, content: Mapping[str, Any]) -> bytes:
        """If it does not fit, its longest values are left out."""
        kept = dict(content)
        while len(text := json.dumps(kept, ensure_ascii=False).encode(errors="replace")) > self.size:
            del kept[max(kept, key=lambda key: len(str(kept[key])))]
        return text.ljust(self.size, b"\0")

    def decode(self, content: bytes) -> dict[str, Any]:
        """A section that was being written when its process died reads as empty."""
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(content[self.start :][: self.size].rstrip(b"\0")), dict):
                return found
        return {}


PROCESS: Final = Section(SLOT_BYTES, 896)  # how to tell that it still runs, and where its output goes
LAUNCHER: Final = Section(1024, 256)  # what its launcher, or another rank, saw of its end
RESOURCE: Final = Section(1280, 2816)
QUIET: Final = Section(4096, 6144)  # where it was when it last made no progress for a while
ENDING: Final = Section(10240, 6144)
HANDLING: Final = Section(16384, 4096)  # the exception whose `except` or `finally` block it is in
SIZE: Final = 20480
# While a process is frozen, the stacks of its threads follow.
_MOST_STACK_BYTES = 2**20


class Status(NamedTuple):
    slots: Slots
    process: dict[str, Any]
    launcher: dict[str, Any]
    resource: dict[str, Any]
    quiet: dict[str, Any]
    ending: dict[str, Any]
    handling: dict[str, Any]
    frozen_stacks: str


def parse(content: bytes) -> Status:
    """Raises `ValueError`."""
    if not content.startswith(MAGIC) or len(content) < SIZE:
        raise ValueError("not a status file of otel-torch, or one that is cut short")
    sections = (section.decode(content) for section in (PROCESS, LAUNCHER, RESOURCE, QUIET, ENDING, HANDLING))
    slots, stacks = Slots(*_SLOTS.unpack_from(content)[1:]), content[SIZE:].decode(errors="replace")
    return Status._make((slots, *sections, stacks))


def read(path: Path) -> Status:
    """Raises `OSError` or `ValueError`."""
    with path.open("rb") as file:
        return parse(file.read(SIZE + _MOST_STACK_BYTES))


def overwrite(path: Path, content: bytes) -> None:
    """Bring a copy up to date, but for what a launcher has said. Raises `OSError`."""
    after = LAUNCHER.start + LAUNCHER.size
    with path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), content[: LAUNCHER.start], 0)
        os.pwrite(file.fileno(), content[after:SIZE], after)
        os.fsync(file.fileno())  # or other machines see it half a minute later


def add_launchers_word(paths: Sequence[Path], facts: Mapping[str, object]) -> None:
    """For whoever saw the process end. What another has said stays. Raises `OSError` or `ValueError`.

    The first path is the process's own, and any other is a copy that it could not update as it died.
    """
    for path in paths:
        with path.open("r+b") as file:
            known = parse(file.read(SIZE)).launcher
            file.seek(LAUNCHER.start)
            file.write(LAUNCHER.encode({**facts, **known}))
    for copy in paths[1:]:
        overwrite(copy, paths[0].read_bytes())


def zombie_exit_code(pid: int) -> int | None:
    """That of a process whose parent has yet to wait for it, or minus the signal."""
    try:
        state, *fields = _stat(pid)
        return os.waitstatus_to_exitcode(int(fields[48])) if state == b"Z" else None
    except (OSError, ValueError, IndexError):
        return None


def describe_running(pid: int) -> dict[str, Any]:
    """Equal for one process as long as it runs, and for no other. Empty where /proc does not tell."""
    try:
        state, *fields = _stat(pid)
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        machine = f"{socket.gethostname()}/{boot}/{os.readlink('/proc/self/ns/pid')}"
    except (OSError, ValueError):
        return {}
    return {} if state in b"ZX" else {"machine": machine, "pid": pid, "started": int(fields[18])}


def is_fork() -> bool:
    """Whether this process has run no new program since it was forked. False where /proc does not tell."""
    try:
        return bool(int(_stat(os.getpid())[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        return False


def _stat(pid: int) -> list[bytes]:
    """The fields that follow the command's name."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
