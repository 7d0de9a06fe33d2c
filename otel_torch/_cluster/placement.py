"""A process's rank and node, from the live RPC agent or process group, or its launcher's variables."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Any

from otel_torch._cluster.launchers import find_launch, read_number

PROCESS_GROUP = "process_group"
RPC = "rpc"


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    node_rank: int = 0
    source: str = "none"


def find_placement() -> Placement:
    """Rank and world size from the live process group if there is one, else from the launcher."""
    if (group := default_group()) is not None:
        return _live(group.rank(), group.size(), PROCESS_GROUP)
    if (launch := find_launch(os.environ)) is None:
        return Placement()
    return Placement(
        launch.rank, launch.world_size, launch.local_rank or 0, launch.node_rank or 0, launch.source
    )


def from_rpc_agent(agent: Any) -> Placement:
    """A worker's id is its rank. In a dynamic group, the world is as large as it has been seen to be."""
    highest = max(worker.id for worker in agent.get_worker_infos())
    return _live(agent.get_worker_info().id, highest + 1, RPC)


def _live(rank: int, world_size: int, source: str) -> Placement:
    """Add the local rank and the node, which a process group and an RPC agent do not know."""
    launch = find_launch(os.environ)
    if launch and launch.world_size == world_size and launch.rank != rank:
        # This RANK is not ours, so it was exported before the launcher ran.
        launch = find_launch({**os.environ, "RANK": ""}) or launch
    if launch and launch.world_size == world_size:
        return Placement(rank, world_size, launch.local_rank or 0, launch.node_rank or 0, source)
    # The launcher started one process on each node, or there is none, and that process started the ranks.
    nodes = launch.world_size if launch and world_size % launch.world_size == 0 else 1
    node_rank, local_rank = divmod(rank, world_size // nodes)
    if launch is None:
        # Lightning starts its ranks with these, and no RANK.
        local_rank = _first(read_number(os.environ, "LOCAL_RANK"), local_rank)
        node_rank = _first(read_number(os.environ, "GROUP_RANK NODE_RANK"), node_rank)
    elif launch.rank == rank:
        local_rank = launch.local_rank or 0
    return Placement(rank, world_size, local_rank, _first(launch and launch.node_rank, node_rank), source)


def _first(known: int | None, guess: int) -> int:
    return guess if known is None else known


def default_group() -> Any:
    """torch's default process group, if there is one. It imports nothing."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return None if world is None else world.default_pg


def has_rpc_agent() -> bool:
    """Whether this process is between `init_rpc` and `rpc.shutdown`. It imports nothing."""
    is_set = getattr(sys.modules.get("torch.distributed.rpc"), "_is_current_rpc_agent_set", None)
    return is_set is not None and bool(is_set())
