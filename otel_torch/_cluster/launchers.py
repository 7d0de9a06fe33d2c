"""Reads a process's rank and node from its launcher's variables. docs/guides/clusters.md lists them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

KUBERNETES = "kubernetes"


class Launch(NamedTuple):
    """What a launcher says about this process. None is what it does not say."""

    source: str
    rank: int
    world_size: int
    local_rank: int | None
    node_rank: int | None


class _Launcher(NamedTuple):
    """The variables that one launcher sets. Of several names, the first that is set counts."""

    source: str
    rank: str
    world_size: str
    local_rank: str = ""
    node_rank: str = ""
    local_world_size: str = ""


# These two set RANK themselves, for each process. They are known by their variable for the node.
_TORCH_LAUNCHERS = (
    _Launcher("deepspeed", "RANK", "WORLD_SIZE", "LOCAL_RANK", "CROSS_RANK"),
    _Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK"),
)
# The same names, set by a script or by an operator such as Kubeflow's.
_EXPORTED = _Launcher(
    "torchrun",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "NODE_RANK PET_NODE_RANK JOB_COMPLETION_INDEX",
    "LOCAL_WORLD_SIZE",
)
# Innermost first: mpirun may run under srun, and its processes inherit srun's variables.
_TASK_LAUNCHERS = (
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
)
# Slurm numbers its own steps from here, such as the shell that salloc starts.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_MAX_DIGITS = 10


def find_launch(variables: Mapping[str, str]) -> Launch | None:
    """What the innermost launcher says. Nested launchers leave variables that contradict each other."""
    if _is_outside_srun(variables):
        variables = {name: value for name, value in variables.items() if not name.startswith("SLURM_")}
    for launcher in _TORCH_LAUNCHERS:
        if (launch := _read(launcher, variables)) and launch.node_rank is not None:
            return launch
    task = next(filter(None, (_read(launcher, variables) for launcher in _TASK_LAUNCHERS)), None)
    exported = _read(_EXPORTED, variables)
    if task is None or exported is None:
        return task or exported or _indexed_job(variables)
    # A RANK that was exported before srun or mpirun is the same in every task. It can be trusted only where
    # there are more ranks than tasks, because then each task has started ranks and numbered them.
    if exported.world_size <= task.world_size:
        return task
    return exported if task.node_rank is None else exported._replace(node_rank=task.node_rank)


def read_number(variables: Mapping[str, str], names: str) -> int | None:
    """The value of the first of these variables that holds a whole number."""
    for name in names.split():
        if (text := variables.get(name, "").strip()).isdecimal() and len(text) <= _MAX_DIGITS:
            return int(text)
    return None


def _read(launcher: _Launcher, variables: Mapping[str, str]) -> Launch | None:
    rank, world_size, local_rank, node_rank, per_node = (read_number(variables, n) for n in launcher[1:])
    if rank is None or world_size is None or rank >= world_size:
        return None
    if node_rank is None and per_node:
        node_rank = rank // per_node
    return Launch(launcher.source, rank, world_size, local_rank, node_rank)


def _indexed_job(variables: Mapping[str, str]) -> Launch | None:
    """Kubernetes gives each pod its index, but not the number of pods."""
    if (index := read_number(variables, "JOB_COMPLETION_INDEX")) is None:
        return None
    world_size = max(read_number(variables, "WORLD_SIZE") or 0, index + 1)
    return Launch(KUBERNETES, index, world_size, read_number(variables, "LOCAL_RANK"), index)


def _is_outside_srun(variables: Mapping[str, str]) -> bool:
    """A batch script and salloc's shell have a task's variables too, but each is only one process."""
    step = read_number(variables, "SLURM_STEP_ID")
    return "SLURM_SUBMIT_DIR" in variables if step is None else step >= _FIRST_SPECIAL_STEP
