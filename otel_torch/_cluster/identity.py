"""This process's rank, run and attempt, as they become known.

Only the application's own threads call `notice`, `confirm` and `join`, which use the store: the
pipeline thread could be held up there behind a blocking call of the application's. Any thread reads `source`.

An RPC job takes in more processes than a process group beside it, so it gives the rank, the run and the
attempt. The group then only says who shares step traces, because RPC workers do not step together.
"""

from __future__ import annotations

import dataclasses
import multiprocessing
import os
import sys
import threading
import uuid
from collections.abc import Callable
from typing import Any

from otel_torch._cluster import elastic
from otel_torch._cluster.agreement import claim_attempt, first_value, new_attempt_id
from otel_torch._cluster.launchers import KUBERNETES
from otel_torch._cluster.placement import (
    PROCESS_GROUP,
    RPC,
    Placement,
    default_group,
    find_placement,
    from_rpc_agent,
    has_rpc_agent,
)
from otel_torch._cluster.resource import describe_process
from otel_torch._common import names
from otel_torch._common.faults import warn_once
from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._common.spans import ProcessResource
from otel_torch._config.settings import Settings

_HANDED_DOWN = "otel_torch.identity"
_inherited_group = 0
_inherited_agent = False


def disown_group() -> None:
    """Call in a forked child, so that it never uses its parent's process group or RPC agent."""
    global _inherited_group, _inherited_agent
    _inherited_group, _inherited_agent = id(default_group()), has_rpc_agent()


def is_starting_child() -> bool:
    """Whether this is a spawned child that is still importing, and has not got its parent's data yet."""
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
        # Shared trace ids are derived from this. It is this process's own until the ranks have agreed.
        self.seed = self._attempt
        self._given_name = settings.run_id or _slurm_job() or _ray_train_run()
        self._run_id = self._given_name or elastic.earlier_run()
        self._placement: Placement | None = None
        # This process among the ranks that have agreed on `seed`.
        self._in_group = Placement()
        self._group_id = 0
        self._has_agent = False
        self._confirmed = False
        self._source: ProcessResource | None = None
        self.on_join: Callable[[], object] = lambda: None

    def apply(self, settings: Settings) -> None:
        self._settings = settings
        self._source = None

    @property
    def settled(self) -> bool:
        """False while this may be one of several ranks that have not agreed on an attempt yet."""
        if self._placement is not None or self._confirmed:
            return True
        return not _is_spawned_rank() and bool(self._from_parent() or _was_launched_alone())

    @property
    def peers(self) -> tuple[int, int]:
        """This process's index among those that share step traces, and how many they are.

        A rank with no process group is alone, whatever its launcher says, so its traces have their own roots.
        """
        return self._in_group.rank, self._in_group.world_size

    @property
    def has_joined(self) -> bool:
        """Whether this process is in a process group or an RPC job."""
        return self._placement is not None

    @property
    def is_helper(self) -> bool:
        """Whether this is a traced process's child that is no rank of its own, such as a loader's worker."""
        return self._placement is None and bool(self._from_parent())

    def notice(self) -> None:
        """Join the RPC job or the default process group, if new. Otherwise it costs next to nothing."""
        if has_rpc_agent() is not self._has_agent:
            self.notice_rpc_agent()
        group = default_group()
        if group is not None and id(group) != self._group_id:
            self._group_id = id(group)
            self._join_group()

    def confirm(self) -> None:
        """Claim the attempt again at the first step. By then every rank is past its first collective.

        A rank whose predecessor died before writing its token can accept a stale attempt the first time.
        """
        if self._confirmed:
            self.notice()
            return
        self._confirmed = True
        if (group := default_group()) is not None:
            self._group_id = id(group)
            self._join_group()
        elif self._run_id is None and _was_launched_alone():
            elastic.remember_run(self.source().run_id)

    def notice_rpc_agent(self) -> None:
        """Join the RPC job, if there is one, even if this process has joined one before."""
        with self._lock:
            if has_rpc_agent() and not _inherited_agent and not _is_loader_worker():
                from torch._C._distributed_rpc import _get_current_rpc_agent

                agent = _get_current_rpc_agent()
                self.join(getattr(agent, "store", None), from_rpc_agent(agent))
            self._has_agent = has_rpc_agent()

    def expect_rpc_agent(self, store: Any, rank: int) -> None:
        """Before `init_rpc`'s barrier: a run that a process group has begun becomes the whole job's."""
        with self._lock:
            if self._placement is not None:
                self._agree(store, Placement(rank, source=RPC))

    def join(self, store: Any, placement: Placement) -> None:
        """Agree with the other ranks on the attempt and the run."""
        with self._lock:
            if placement.source == RPC or not self._is_rpc_worker:
                self._placement = placement
            self._agree(store, placement)
            self._source = None
            self.source()
        self.on_join()

    @property
    def known_source(self) -> ProcessResource | None:
        """`source`, if it can be had without waiting for the lock."""
        return self._source

    def source(self) -> ProcessResource:
        source = self._source
        if source is None:
            with self._lock:
                source = self._source = self._describe()
        return source

    def hand_down(self) -> None:
        """Give this process's run and rank to the children that it starts from now on."""
        if not is_starting_child():
            self._describe()

    @property
    def _is_rpc_worker(self) -> bool:
        return self._placement is not None and self._placement.source == RPC

    def _agree(self, store: Any, placement: Placement) -> None:
        by_rpc = placement.source == RPC
        # A dynamic RPC group's size differs from one worker's arrival to the next.
        scope = f"{self._given_name}/{RPC if by_rpc else placement.world_size}"
        proposal = self._attempt if by_rpc else new_attempt_id()
        try:
            attempt = claim_attempt(store, scope, placement.rank, self._token, proposal)
            if not by_rpc:
                self.seed, self._in_group = attempt, placement
            if by_rpc or not self._is_rpc_worker:
                self._attempt = attempt
                if self._given_name is None:
                    earlier = self._run_id or self._from_parent().get("run_id")
                    self._run_id = first_value(store, "otel_torch/run", earlier or attempt)
                    elastic.remember_run(self._run_id)
        except Exception as error:
            reraise_interrupt()
            warn_once("the job's store cannot be used (%s), so ranks may not share traces", error)

    def _join_group(self) -> None:
        from torch.distributed import distributed_c10d

        # A forked child would be writing on its parent's connection to the store.
        if self._group_id != _inherited_group and not _is_loader_worker():
            self.join(distributed_c10d._get_default_store(), find_placement())

    def _from_parent(self) -> dict[str, Any]:
        inherited: dict[str, Any] = handed_down().get(_HANDED_DOWN, {})
        return inherited if inherited.get("pid") != os.getpid() else inherited.get("parent", {})

    def _tell_children(self, run_id: str, attempt: str, placement: Placement | None) -> None:
        # A launcher's variables reach children by themselves.
        live = placement is not None and placement.source in (PROCESS_GROUP, RPC)
        handed_down()[_HANDED_DOWN] = {
            "pid": os.getpid(),
            "parent": self._from_parent(),
            "name": self._given_name,
            "run_id": run_id,
            "attempt": attempt,
            "placement": dataclasses.asdict(placement) if placement and live else None,
        }

    def _describe(self) -> ProcessResource:
        attempt, run_id, placement = self._attempt, self._run_id, self._placement
        parent = self._from_parent()
        if placement is None and parent and parent["name"] == self._given_name:
            attempt, run_id = parent["attempt"], parent["run_id"]
            if parent["placement"] and (parent["placement"]["source"] == RPC or default_group() is None):
                placement = Placement(**parent["placement"])
        placement = placement or find_placement()
        run_id = run_id or attempt
        self._tell_children(run_id, attempt, placement)
        identity: dict[str, Any] = {
            names.RUN_ID: run_id,
            names.RUN_ATTEMPT: attempt,
            names.RANK: placement.rank,
            names.WORLD_SIZE: placement.world_size,
            names.LOCAL_RANK: placement.local_rank,
            names.NODE_RANK: placement.node_rank,
            names.RANK_SOURCE: placement.source,
        }
        resource = describe_process(self._settings, self._token, placement.rank, identity)
        node_id = placement.rank if placement.source == RPC else placement.node_rank
        on_every_span = {names.RANK: placement.rank, names.NODE_ID: node_id}
        return ProcessResource(run_id, attempt, placement.rank, placement.world_size, resource, on_every_span)


def _was_launched_alone() -> bool:
    """Pod 0 of an indexed Job cannot tell whether there are other pods."""
    placement = find_placement()
    return placement.world_size == 1 and placement.source != KUBERNETES


def _is_spawned_rank() -> bool:
    """Whether `torch.multiprocessing.spawn` started this process. It sets no variables."""
    target = getattr(multiprocessing.current_process(), "_target", None)
    return getattr(target, "__module__", None) == "torch.multiprocessing.spawn"


def _is_loader_worker() -> bool:
    from torch.utils.data import get_worker_info

    return get_worker_info() is not None


def _slurm_job() -> str | None:
    job = os.environ.get("SLURM_JOB_ID")
    return f"{os.environ.get('SLURM_JOB_NAME') or 'job'}-{job}" if job else None


def _ray_train_run() -> str | None:
    """It stays the same when Ray starts new workers after a failure. It imports nothing."""
    context = getattr(sys.modules.get("ray.train.v2._internal.execution.context"), "_train_context", None)
    run_id = getattr(getattr(context, "train_run_context", None), "run_id", None)
    return f"ray-{run_id}" if run_id else None
