"""This process's rank, run and attempt, as they become known.

Only the application's own threads call `notice`, `confirm` and `join`, which use the store: the
pipeline thread could be held up there behind a blocking call of the application's. Any thread reads `source`.
"""

from __future__ import annotations

import dataclasses
import multiprocessing
import os
import threading
import uuid
from typing import Any

from otel_torch import _names
from otel_torch._cluster.agreement import claim_attempt, first_value, new_attempt_id
from otel_torch._cluster.placement import PROCESS_GROUP, Placement, default_group, find_placement
from otel_torch._cluster.resource import describe_process
from otel_torch._faults import warn_once
from otel_torch._finished import Source
from otel_torch._settings import Settings

_HANDED_DOWN = "otel_torch.identity"
_inherited_group = 0


def disown_group() -> None:
    """Call in a forked child."""
    global _inherited_group
    _inherited_group = id(default_group())


def is_starting_child() -> bool:
    """Whether this is a spawned child that is still importing, and has yet to hear from its parent."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def handed_down() -> dict[str, Any]:
    """Plain data that `multiprocessing` copies to each child, however it is started."""
    config: dict[str, Any] = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    return config


class Identity:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.RLock()
        self._token = str(uuid.uuid4())
        self._attempt = new_attempt_id()
        # What shared trace ids derive from. It is private until the ranks have agreed.
        self.seed = self._attempt
        self._given_name = settings.run_id or _slurm_job()
        self._run_id = self._given_name
        self._placement: Placement | None = None
        self._node_id: int | None = None
        self._group_id = 0
        self._confirmed = False
        self._source: Source | None = None

    def apply(self, settings: Settings) -> None:
        self._settings = settings
        self._source = None

    @property
    def settled(self) -> bool:
        """False while this is one of several ranks that have yet to meet."""
        if self._placement is not None or self._confirmed or self._from_parent():
            return True
        return find_placement().world_size == 1

    @property
    def is_helper(self) -> bool:
        """Whether this is a traced process's child that is no rank of its own, such as a loader's worker."""
        return self._placement is None and bool(self._from_parent())

    def notice(self) -> None:
        """Join the default process group's job, if there is a new one. Otherwise it costs next to nothing."""
        group = default_group()
        if group is not None and id(group) != self._group_id:
            self._group_id = id(group)
            self._join_group()

    def confirm(self) -> None:
        """Claim again at the first step. By then every rank is past its first collective.

        A rank whose predecessor died before taking its seat can accept a stale attempt the first time.
        """
        if self._confirmed:
            self.notice()
            return
        self._confirmed = True
        if (group := default_group()) is not None:
            self._group_id = id(group)
            self._join_group()

    def join(self, store: Any, placement: Placement, node_id: int | None = None) -> None:
        """Agree with the other ranks on the attempt and the run."""
        with self._lock:
            self._placement = placement
            self._node_id = self._node_id if node_id is None else node_id
            try:
                scope = f"{self._given_name}/{placement.world_size}"
                self._attempt = claim_attempt(store, scope, placement.rank, self._token, new_attempt_id())
                self.seed = self._attempt
                if self._given_name is None:
                    earlier = self._run_id or self._from_parent().get("run_id")
                    self._run_id = first_value(store, "otel_torch/run", earlier or self._attempt)
            except Exception as error:
                warn_once("the job's store cannot be used (%s), so ranks may not share traces", error)
            self._source = None
            self.source()

    def source(self) -> Source:
        source = self._source
        if source is None:
            with self._lock:
                source = self._source = self._describe()
        return source

    def hand_down(self) -> None:
        """Tell children that are started from now on whose they are."""
        if not is_starting_child():
            self._describe()

    def _join_group(self) -> None:
        from torch.distributed import distributed_c10d
        from torch.utils.data import get_worker_info

        # A forked child would be writing on its parent's connection to the store.
        if self._group_id != _inherited_group and get_worker_info() is None:
            self.join(distributed_c10d._get_default_store(), find_placement())

    def _from_parent(self) -> dict[str, Any]:
        told: dict[str, Any] = handed_down().get(_HANDED_DOWN, {})
        return told if told.get("pid") != os.getpid() else told.get("parent", {})

    def _tell_children(self, run_id: str, attempt: str, placement: Placement | None) -> None:
        # A launcher's variables reach children by themselves.
        live = placement is not None and placement.source == PROCESS_GROUP
        handed_down()[_HANDED_DOWN] = {
            "pid": os.getpid(),
            "parent": self._from_parent(),
            "name": self._given_name,
            "run_id": run_id,
            "attempt": attempt,
            "placement": dataclasses.asdict(placement) if placement and live else None,
        }

    def _describe(self) -> Source:
        attempt, run_id, placement = self._attempt, self._run_id, self._placement
        parent = self._from_parent()
        if placement is None and parent and parent["name"] == self._given_name:
            attempt, run_id = parent["attempt"], parent["run_id"]
            if parent["placement"] and default_group() is None:
                placement = Placement(**parent["placement"])
        placement = placement or find_placement()
        run_id = run_id or attempt
        self._tell_children(run_id, attempt, placement)
        identity: dict[str, Any] = {
            _names.RUN_ID: run_id,
            _names.RUN_ATTEMPT: attempt,
            _names.RANK: placement.rank,
            _names.WORLD_SIZE: placement.world_size,
            _names.LOCAL_RANK: placement.local_rank,
            _names.NODE_RANK: placement.node_rank,
            _names.RANK_SOURCE: placement.source,
        }
        resource = describe_process(self._settings, self._token, placement.rank, identity)
        node_id = placement.node_rank if self._node_id is None else self._node_id
        on_every_span = {_names.RANK: placement.rank, _names.NODE_ID: node_id}
        return Source(run_id, attempt, placement.rank, placement.world_size, resource, on_every_span)


def _slurm_job() -> str | None:
    job = os.environ.get("SLURM_JOB_ID")
    return f"{os.environ.get('SLURM_JOB_NAME') or 'job'}-{job}" if job else None
