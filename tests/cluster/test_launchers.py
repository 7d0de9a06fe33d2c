"""Each launcher's variables, as its own source or documentation gives them, and the place that they mean."""

import os

import pytest
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the backend)

import otel_torch
from tests.support.traces import read_directory

# torch/distributed/elastic/agent/server/local_elastic_agent.py
TORCHRUN = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4, "GROUP_RANK": 1}
# deepspeed/launcher/launch.py, on the second of two nodes, which have 2 and 4 GPUs
DEEPSPEED = {"RANK": 3, "WORLD_SIZE": 6, "LOCAL_RANK": 1, "LOCAL_SIZE": 4, "CROSS_RANK": 1, "CROSS_SIZE": 2}
# lightning/fabric/strategies/launchers/subprocess_script.py
LIGHTNING = {"WORLD_SIZE": 8, "LOCAL_RANK": 1, "NODE_RANK": 1}
# Slurm's src/common/env.c, and SLURM_INTERACTIVE_STEP in slurm.h. A task inherits the batch script's.
SBATCH = {"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_NODEID": 0, "SLURM_SUBMIT_DIR": "/home"}
SALLOC = SBATCH | {"SLURM_STEP_ID": 0xFFFFFFFA}
SRUN = SBATCH | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 4}
SRUN |= {"SLURM_PROCID": 3, "SLURM_LOCALID": 1, "SLURM_NODEID": 1}
SRUN_PER_NODE = SRUN | {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 1, "SLURM_LOCALID": 0}
# Open MPI's FAQ on running jobs. Its NODE_RANK counts processes on the node, not nodes.
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": 7, "SIZE": 9, "LOCAL_RANK": 1, "LOCAL_SIZE": 3, "NODE_RANK": 1}.items()
}
# The proxy of MPICH's Hydra
HYDRA = {"PMI_RANK": 5, "PMI_SIZE": 6, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}
# Kubernetes, "Indexed Job for Parallel Processing with Static Work Assignment"
POD = {"JOB_COMPLETION_INDEX": 1}
# The PyTorch controller of Kubeflow's training operator, envvar.go
KUBEFLOW = {"RANK": 1, "WORLD_SIZE": 2}

# Source, rank, world size, local rank and node.
BEFORE_THE_GROUP = {
    "nothing": ({}, ("none", 0, 1, 0, 0)),
    "torchrun": (TORCHRUN, ("torchrun", 5, 8, 1, 1)),
    "deepspeed": (DEEPSPEED, ("deepspeed", 3, 6, 1, 1)),
    "deepspeed in a batch script": (SBATCH | DEEPSPEED | {"NODE_RANK": 0}, ("deepspeed", 3, 6, 1, 1)),
    "sbatch": (SBATCH, ("none", 0, 1, 0, 0)),
    "salloc": (SALLOC, ("none", 0, 1, 0, 0)),
    "srun": (SRUN, ("slurm", 3, 4, 1, 1)),
    "srun with fewer tasks than the job": (SRUN_PER_NODE, ("slurm", 1, 2, 0, 1)),
    "RANK exported before srun": (
        SRUN | {"RANK": 0, "WORLD_SIZE": 4, "LOCAL_RANK": 0},
        ("slurm", 3, 4, 1, 1),
    ),
    "RANK exported in each task": (SRUN | {"RANK": 3, "WORLD_SIZE": 4}, ("slurm", 3, 4, 1, 1)),
    "RANK left by an image": (SRUN | {"RANK": 0, "WORLD_SIZE": 1}, ("slurm", 3, 4, 1, 1)),
    "RANK in a batch script": (SBATCH | {"RANK": 1, "WORLD_SIZE": 2}, ("torchrun", 1, 2, 0, 0)),
    "a task that numbers its own ranks": (
        SRUN_PER_NODE | {"RANK": 6, "WORLD_SIZE": 8, "LOCAL_RANK": 2},
        ("torchrun", 6, 8, 2, 1),
    ),
    "torchrun under srun": (SRUN_PER_NODE | TORCHRUN, ("torchrun", 5, 8, 1, 1)),
    "torchrun ordering nodes its own way": (
        SRUN_PER_NODE | {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "GROUP_RANK": 0},
        ("torchrun", 0, 2, 0, 0),
    ),
    "Open MPI": (SBATCH | OPEN_MPI, ("mpi", 7, 9, 1, 2)),
    "RANK exported before mpirun": (OPEN_MPI | {"RANK": 0, "WORLD_SIZE": 9}, ("mpi", 7, 9, 1, 2)),
    "Hydra in a batch script": (SBATCH | HYDRA, ("mpi", 5, 6, 1, 2)),
    "PMI alone": ({"PMI_RANK": 2, "PMI_SIZE": 4}, ("mpi", 2, 4, 0, 0)),
    "srun --mpi=pmi2": (SRUN | {"PMI_RANK": 3, "PMI_SIZE": 4}, ("mpi", 3, 4, 1, 1)),
    "indexed Job": (POD, ("kubernetes", 1, 2, 0, 1)),
    "indexed Job with its size": (POD | {"WORLD_SIZE": 4}, ("kubernetes", 1, 4, 0, 1)),
    "indexed Job with RANK": (POD | {"RANK": 1, "WORLD_SIZE": 4}, ("torchrun", 1, 4, 0, 1)),
    "torchrun in an indexed Job": (POD | TORCHRUN, ("torchrun", 5, 8, 1, 1)),
    "Kubeflow": (KUBEFLOW | {"PET_NODE_RANK": 1}, ("torchrun", 1, 2, 0, 1)),
    "not numbers": (SRUN | {"RANK": "", "WORLD_SIZE": "many"}, ("slurm", 3, 4, 1, 1)),
    "a rank outside its world": ({"RANK": 9, "WORLD_SIZE": 2}, ("none", 0, 1, 0, 0)),
}
# The group's rank and size, then the local rank and the node.
IN_THE_GROUP = {
    "torchrun": (TORCHRUN, (5, 8, 1, 1)),
    "deepspeed": (DEEPSPEED, (3, 6, 1, 1)),
    "Lightning": (LIGHTNING, (5, 8, 1, 1)),
    "RANK exported before srun": (SRUN | {"RANK": 0, "WORLD_SIZE": 4}, (3, 4, 1, 1)),
    "ranks in another order than tasks": (SRUN, (0, 4, 1, 1)),
    "a task that spawns its ranks": (SRUN_PER_NODE, (6, 8, 2, 1)),
    "a task that spawns its ranks, with RANK exported before srun": (
        SRUN_PER_NODE | {"RANK": 0, "WORLD_SIZE": 8},
        (6, 8, 2, 1),
    ),
    "indexed Job": (POD, (1, 4, 0, 1)),
    "a pod that spawns its ranks": (KUBEFLOW, (6, 8, 2, 1)),
    "no launcher": ({}, (2, 4, 2, 0)),
}


@pytest.fixture
def one_step(tmp_path):
    def run(variables):
        os.environ.update({name: str(value) for name, value in variables.items()})
        otel_torch.configure(directory=tmp_path, print_summary=False)
        with otel_torch.step():
            pass
        assert otel_torch.shutdown(60)
        return read_directory(tmp_path)

    return run


def place_of(spans):
    (span,) = spans.of_kind("rank")
    names = ("rank_source", "rank", "world_size", "local_rank", "node.rank")
    place = tuple(span.resource[f"torch.{name}"] for name in names)
    assert (span["torch.rank"], span["torch.node.id"]) == (place[1], place[4])
    return place


@pytest.mark.parametrize(("variables", "expected"), BEFORE_THE_GROUP.values(), ids=BEFORE_THE_GROUP)
def test_with_no_group_the_launcher_gives_the_place_and_each_trace_has_a_root(one_step, variables, expected):
    spans = one_step(variables)
    assert place_of(spans) == expected
    assert spans.trees() == [f"step(rank {expected[1]})"]


@pytest.mark.parametrize(("variables", "expected"), IN_THE_GROUP.values(), ids=IN_THE_GROUP)
def test_a_group_gives_the_rank_and_the_launcher_the_node(one_step, variables, expected):
    dist.init_process_group("fake", store=dist.HashStore(), rank=expected[0], world_size=expected[1])
    try:
        assert place_of(one_step(variables)) == ("process_group", *expected)
    finally:
        dist.destroy_process_group()


def test_pods_that_do_not_know_their_number_share_one_run_and_each_steps_trace(jobs):
    script = """
        import os, time, torch.distributed as dist, otel_torch
        otel_torch.configure(directory="traces", print_summary=False)
        with otel_torch.span("download"):
            pass
        time.sleep(0.7)  # longer than a span takes to be exported
        index = int(os.environ["JOB_COMPLETION_INDEX"])
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=index, world_size=3)
        with otel_torch.step():
            dist.barrier()
        dist.destroy_process_group()
    """
    for pod in [jobs.start(script, env={"JOB_COMPLETION_INDEX": index}) for index in range(3)]:
        pod.wait()
    spans = read_directory(jobs.directory / "traces")
    assert sorted(rank["torch.node.id"] for rank in spans.one("step").children) == [0, 1, 2]
    assert len({span.resource["torch.run.id"] for span in spans}) == 1
