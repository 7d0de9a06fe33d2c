"""A real job's metrics, sent through Jaeger to a real Prometheus, against the rules and the dashboard."""

import json

import pytest

from tests.backends.programs import DEPLOY
from tests.support.processes import free_port, wait_until
from tests.support.prometheus import Prometheus

pytestmark = pytest.mark.backend

PANELS = json.loads((DEPLOY / "grafana" / "training.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ()) if "expr" in target]
JOB = """
    import os, time, otel_torch, torch, torch.distributed as dist

    def begun(fault, rank):
        return dist.get_rank() == rank and os.path.exists(fault)

    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(0.25 if begun("slow", 1) else 0.05)
                yield torch.ones(2)

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []
    for batch in torch.utils.data.DataLoader(Data()):
        model(batch).sum().backward()
        optimizer.step()
        otel_torch.record({"tokens": 2, "flops": 10, "peak_flops": 1000})
        if begun("slow", 0):
            kept.append(torch.ones(500_000))
        while begun("stall", 1):
            time.sleep(0.1)
"""


def test_each_rule_fires_for_its_fault_and_the_dashboard_has_data(jobs, jaeger, tmp_path_factory):
    env = {"OTEL_METRIC_EXPORT_INTERVAL": 125, "OTEL_TORCH_RUN_ID": "run", "OTEL_TORCH_STALL_TIMEOUT": 3}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    run = ("otel-torch", "run", "--metrics-endpoint", jaeger.http_endpoint, "--", "python", jobs.write(JOB))
    ranks = [jobs.start_command(*run, env={**env, "RANK": rank}) for rank in range(2)]

    with Prometheus(jaeger.metrics_address, tmp_path_factory.mktemp("prometheus")) as prometheus:

        def firing():
            alerts = prometheus.query('ALERTS{alertstate="firing", torch_run_id="run"}')
            return {(labels["alertname"], labels.get("torch_rank")) for labels, _ in alerts}

        # The rules learn what is usual first.
        wait_until(lambda: prometheus.query("torch_run:steps:rate10m offset 15s") and not firing())

        (jobs.directory / "slow").touch()
        wait_until(lambda: ("TrainingThroughputFalling", None) in firing())
        lasting = {("TrainingRankSlow", "1"), ("TrainingMemoryGrowing", "0")}
        wait_until(lambda: firing() - {("TrainingThroughputFalling", None)} == lasting)
        for query in QUERIES:
            assert prometheus.query(query.replace("$run", "run").replace("$__rate_interval", "1m")), query

        (jobs.directory / "stall").touch()
        wait_until(lambda: ("TrainingStalled", None) in firing())

        for rank in ranks:
            rank.kill()
        wait_until(lambda: firing() == {("TrainingSilent", None)})
