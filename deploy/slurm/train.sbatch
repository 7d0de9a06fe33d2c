#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#
# Runs a script under torchrun, with a Collector agent on each node for as long as the job lasts:
#   GATEWAY_ENDPOINT=http://gateway:4318 sbatch deploy/slurm/train.sbatch train.py --epochs 3

set -euo pipefail

export GATEWAY_ENDPOINT=${GATEWAY_ENDPOINT:?set it to the OTLP/HTTP address of the gateway or the backend}
export COLLECTOR=${COLLECTOR:-otelcol-contrib}
export AGENT_CONFIG=${AGENT_CONFIG:-deploy/collector/agent.yaml}
export HTTP_PORT=${HTTP_PORT:-4318} METRICS_PORT=${METRICS_PORT:-8888}
# On the node's own disk. What one job could not forward, the next one on that node does.
export QUEUE_DIR=${QUEUE_DIR:-/var/tmp/otel-torch-agent-$UID}
export DRAIN_SECONDS=${DRAIN_SECONDS:-60}
export RANKS_PER_NODE=${RANKS_PER_NODE:-gpu} MASTER_PORT=${MASTER_PORT:-29500}
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR

agent_holds_spans() {
    curl --silent --max-time 5 --noproxy '*' "http://127.0.0.1:$METRICS_PORT/metrics" |
        grep --quiet '^otelcol_exporter_queue_size.* [1-9][^ ]*$'
}

on_each_node() {
    DATA_DIR=$QUEUE_DIR "$COLLECTOR" --config "$AGENT_CONFIG" &
    local agent=$! status=0

    # No need to wait for the agent: ranks keep their spans until it answers.
    otel-torch run --endpoint "127.0.0.1:$HTTP_PORT" -- \
        torchrun --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" \
        --nproc-per-node "$RANKS_PER_NODE" --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" \
        "$@" || status=$?

    # An agent that is told to stop leaves its queue on disk, so let it finish first.
    local deadline=$((SECONDS + DRAIN_SECONDS))
    while agent_holds_spans; do
        if ((SECONDS >= deadline)); then
            echo "Spans that $GATEWAY_ENDPOINT has not taken stay in $HOSTNAME:$QUEUE_DIR" >&2
            break
        fi
        sleep 1
    done
    kill "$agent"
    wait "$agent"
    return "$status"
}

export -f agent_holds_spans on_each_node
srun bash -c 'on_each_node "$@"' on_each_node "$@"
