"""A process's rank and node, from the live RPC agent or process group, or its launcher's variables."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

PROCESS_GROUP = "process_group"
RPC = "rpc"


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    node_rank: int = 0
    source: str = "none"


class _Launcher(NamedTuple):
    """The variables that one launcher sets. Of several names, the first that is set counts."""

    source: str
    rank: str
    world_size: str
    local_rank: str = ""
    node_rank: str = ""
    local_world_size: str = ""


# Innermost first: torchrun runs under srun or mpirun, and its workers inherit their variables.
_LAUNCHERS = (
    _Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK NODE_RANK", "LOCAL_WORLD_SIZE"),
    _Launcher(
        "mpi",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        local_world_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    _Launcher(
        "mpi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID SLURM_LOCALID", "SLURM_NODEID", "MPI_LOCALNRANKS"
    ),
    _Launcher("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NODEID"),
    _Launcher("kubernetes", "JOB_COMPLETION_INDEX", "WORLD_SIZE", node_rank="JOB_COMPLETION_INDEX"),
)


def find_placement() -> Placement:
    """The live process group's word on rank and world size, else the launcher's."""
    group = default_group()
    return from_launcher(os.environ) if group is None else _live(group.rank(), group.size(), PROCESS_GROUP)


def from_rpc_agent(agent: Any) -> Placement:
    """A worker's id is its rank. In a dynamic group, the world is as large as it has been seen to be."""
    highest = max(worker.id for worker in agent.get_worker_infos())
    return _live(agent.get_worker_info().id, highest + 1, RPC)


def _live(rank: int, world_size: int, source: str) -> Placement:
    launched = from_launcher(os.environ)
    if (launched.rank, launched.world_size) == (rank, world_size) and launched.source != "none":
        return replace(launched, source=source)
    # The launcher started one process on each node, or none, and that process started the ranks.
    nodes = launched.world_size if world_size % launched.world_size == 0 else 1
    per_node = world_size // nodes
    local_rank = _number(os.environ, "LOCAL_RANK")
    node_rank = _number(os.environ, "GROUP_RANK NODE_RANK")
    return Placement(
        rank,
        world_size,
        rank % per_node if local_rank is None or launched.source != "none" else local_rank,
        rank // per_node if node_rank is None else node_rank,
        source,
    )


def from_launcher(variables: Mapping[str, str]) -> Placement:
    """All fields come from one launcher, since nested ones leave variables that contradict each other."""
    for launcher in _LAUNCHERS:
        rank, world_size, local_rank, node_rank, per_node = (_number(variables, n) for n in launcher[1:])
        if launcher.source == "kubernetes" and rank is not None:
            world_size = world_size or rank + 1  # an indexed Job does not tell its size
        if launcher.source == "slurm" and _in_batch_script(variables):
            continue
        if rank is not None and world_size is not None and rank < world_size:
            if node_rank is None:
                node_rank = rank // per_node if per_node else 0
            return Placement(rank, world_size, local_rank or 0, node_rank, launcher.source)
    return Placement()


def default_group() -> Any:
    """torch's default process group, if there is one. It imports nothing."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return None if world is None else world.default_pg


def has_rpc_agent() -> bool:
    """Whether this process is between `init_rpc` and `rpc.shutdown`. It imports nothing."""
    is_set = getattr(sys.modules.get("torch.distributed.rpc"), "_is_current_rpc_agent_set", None)
    return is_set is not None and bool(is_set())


def _in_batch_script(variables: Mapping[str, str]) -> bool:
    """It has a task's variables too, but is one process whatever SLURM_NTASKS says."""
    return "SLURM_SUBMIT_DIR" in variables and "SLURM_STEP_ID" not in variables


def _number(variables: Mapping[str, str], names: str) -> int | None:
    for name in names.split():
        if (text := variables.get(name, "").strip()).isdecimal() and len(text) < 10:
            return int(text)
    return None
