"""Ranks, agents, a gateway and Jaeger, each run from its file in deploy/."""

import os
import sys
from pathlib import Path

import pytest

from tests.backends import programs
from tests.backends.training import TRAIN, assert_whole_steps, train_traced
from tests.support.processes import free_port, wait_until
from tests.support.traces import Spans, read_directory

pytestmark = pytest.mark.backend


def drain(*hops):
    for hop in hops:
        wait_until(lambda hop=hop: hop.queued() == 0)


def test_no_span_is_lost_when_every_hop_is_down_or_crashes_in_turn(jobs, jaeger, collectors, tmp_path):
    gateway = collectors("gateway", to=jaeger)
    agent = collectors("agent", to=gateway)
    jaeger.stop()
    gateway.stop()

    train_traced(jobs, 20, OTEL_TORCH_ENDPOINT=agent.http_endpoint, OTEL_TORCH_DIRECTORY=tmp_path / "copy")
    recorded = read_directory(tmp_path / "copy")
    assert agent.queued() == len(recorded)

    agent.kill()
    gateway.start()
    drain(agent.start())
    assert gateway.queued() == len(recorded)

    gateway.kill()
    jaeger.start()
    drain(gateway.start())

    stored = jaeger.spans()
    assert {(s.trace_id, s.span_id) for s in stored} == {(s.trace_id, s.span_id) for s in recorded}
    assert_whole_steps(stored.of_kind("step"), steps=20, ranks=2)


def test_two_nodes_share_trace_ids_within_an_attempt_and_never_across(jobs, jaeger, collectors):
    gateway = collectors("gateway", to=jaeger)
    agents = [collectors("agent", to=gateway) for _ in range(2)]
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    torchrun = ["torchrun", "--nnodes=2", "--nproc-per-node=2", "--max-restarts=3", *rendezvous]

    nodes = [
        jobs.start_command(
            *("otel-torch", "run", "--endpoint", agent.http_endpoint, "--"),
            *(*torchrun, f"--rdzv-conf=is_host={index == 0}", TRAIN, 6, 3),
        )
        for index, agent in enumerate(agents)
    ]
    for node in nodes:
        node.wait()
    drain(*agents, gateway)

    spans = jaeger.spans()
    attempts = {}
    for span in spans.of_kind("rank"):
        attempts.setdefault(span["torch.run.attempt"], Spans()).append(span)
    failed, *_, restarted = attempts.values()
    assert len({span["torch.run.id"] for span in spans.of_kind("rank")}) == 1
    assert not {span.trace_id for span in failed} & {span.trace_id for span in restarted}

    roots = [root for root in spans.of_kind("step") if root.children[0] in restarted]
    assert_whole_steps(roots, steps=6, ranks=4)
    places = {(span["torch.rank"], span["torch.node.rank"], span["torch.local_rank"]) for span in restarted}
    assert places == {(0, 0, 0), (1, 0, 1), (2, 1, 0), (3, 1, 1)}
    for step in range(3):
        before = [span for span in failed if span.attributes.get("torch.step") == step]
        assert len({span.trace_id for span in before}) == 1
        assert {span["torch.node.rank"] for span in before} == {0, 1}


@pytest.fixture
def slurm(tmp_path):
    """The environment of a one-node allocation, with stand-ins for the two commands that the script calls."""
    commands = tmp_path / "bin"
    commands.mkdir()
    for name, body in {"srun": 'SLURM_NODEID=0 exec "$@"', "scontrol": 'echo "$3"'}.items():
        (commands / name).write_text(f"#!/bin/bash\n{body}\n")
        (commands / name).chmod(0o755)
    return {
        "PATH": os.pathsep.join([str(commands), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "SLURM_JOB_NODELIST": "127.0.0.1",
        "SLURM_JOB_NUM_NODES": 1,
        "SLURM_JOB_NAME": "train",
        "SLURM_JOB_ID": 4711,
        "COLLECTOR": programs.required(programs.COLLECTOR),
        "AGENT_CONFIG": programs.DEPLOY / "collector" / "agent.yaml",
        "QUEUE_DIR": tmp_path / "queue",
        "RANKS_PER_NODE": 1,
        **{f"{name}_PORT": free_port() for name in ("HTTP", "GRPC", "METRICS", "MASTER")},
    }


def test_the_slurm_script_keeps_what_it_cannot_forward_for_the_next_job(jobs, jaeger, slurm):
    sbatch = ["bash", programs.DEPLOY / "slurm" / "train.sbatch"]
    env = {**slurm, "GATEWAY_ENDPOINT": jaeger.http_endpoint}
    jaeger.stop()

    first = jobs.command(*sbatch, TRAIN, 3, env={**env, "DRAIN_SECONDS": 0})
    assert f"stay in {os.uname().nodename}:{env['QUEUE_DIR']}" in first.stderr

    jaeger.start()
    jobs.command(*sbatch, jobs.write("raise SystemExit(1)"), env=env, expect=1)

    roots = jaeger.spans().of_kind("step")
    assert_whole_steps(roots, steps=3, ranks=1)
    assert "4711" in roots[0].resource["torch.run.id"]
