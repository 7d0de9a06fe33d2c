import logging
import re

import pytest
import torch
from torch import nn
from torch.distributed._composable import checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

import otel_torch
from tests import simcuda
from tests.hooks.training import Block, Transformer
from tests.support.processes import ROOT


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "otel_torch")
    return lambda: [line.removeprefix("rank 0: ") for line in caplog.messages if line.startswith("rank 0: ")]


def settings_of(span):
    return {
        key.removeprefix("torch.model."): value
        for key, value in span.attributes.items()
        if key.startswith("torch.model.") and key != "torch.model.structure"
    }


def test_a_plain_model(exported, log):
    model = Transformer(12)
    model.embedding.requires_grad_(False)
    otel_torch.describe(model)

    outline = [
        "Transformer [510, 490 trainable]",
        "  embedding: Linear(in_features=4, out_features=4, bias=True) [20 frozen]",
        "  layers: ModuleList [480]",
        "    0-11: 12 x Block [40]",
        "      attention: Linear(in_features=4, out_features=4, bias=True) [20]",
        "      mlp: Sequential [20]",
        "        0: Linear(in_features=4, out_features=4, bias=True) [20]",
        "        1: ReLU(inplace=True)",
        "  head: Linear(in_features=4, out_features=2, bias=True) [10]",
    ]
    assert log() == [
        "model: Transformer",
        *(f"  {line}" for line in outline),
        "parameters: 510 (float32)",
        "trainable_parameters: 490",
        "wrapper: none",
        "device_mesh: none",
        "reshard_after_forward: False",
        "activation_checkpointing: False",
        "activation_cpu_offload: False",
        "mixed_precision: none",
    ]
    spans = exported()
    assert spans.trees() == ["setup(describe)"]
    assert spans.one("describe")["torch.model.structure"] == "\n".join(outline)
    assert spans.one("describe")["torch.model.parameters"] == 510


def test_checkpointing_offloading_and_autocast(exported, log):
    model = Transformer(12)
    for index in range(0, 12, 2):
        model.layers[index] = checkpoint_wrapper(model.layers[index])
    checkpoint(model.embedding)
    model.head.gradient_checkpointing = True
    model.head = offload_wrapper(model.head)
    with torch.autocast("cpu"):
        otel_torch.describe(model)

    assert {
        "      {0,2,...,10}: 6 x CheckpointWrapper [40]",
        "      {1,3,...,11}: 6 x Block [40]",
        "activation_checkpointing: True (embedding, layers.{0,2,...,10}, head)",
        "activation_cpu_offload: True (head)",
        "mixed_precision: cpu autocast to bfloat16",
    } <= set(log())
    settings = settings_of(exported().one("describe"))
    assert settings["activation_checkpointing"] is settings["activation_cpu_offload"] is True


def test_a_large_model_fits_the_span_and_is_logged_whole(exported, log):
    otel_torch.describe(
        nn.ModuleDict({f"é{n}": nn.Sequential(*map(Block, range(1, n))) for n in range(2, 30)})
    )
    otel_torch.describe(nn.Sequential(*(nn.Linear(1, n) for n in range(1, 200))))

    deep, wide = (span["torch.model.structure"] for span in exported().named("describe"))
    assert "é29: Sequential" in deep
    for structure in (deep, wide):
        assert len(structure.encode()) <= 2000
        assert structure.endswith("(the log has the rest)")
    assert "    198: Linear(in_features=1, out_features=199, bias=True) [398]" in log()


def test_it_runs_no_operator_and_none_of_the_models_code(exported):
    class Talkative(nn.Linear):
        def extra_repr(self):
            raise AssertionError

    class NoOperators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, *_, **__):
            raise AssertionError(operator)

    model = nn.ModuleDict(
        {
            "talkative": Talkative(2, 2),
            "parametrized": nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2), "bias"),
            "lazy": nn.LazyLinear(2),
            "meta": nn.Linear(2, 2, device="meta"),
            "slope": nn.LeakyReLU(torch.tensor(0.5)),
            "absent": None,
        }
    )
    model["tied"], model["talkative"].owner = model["meta"], model
    with NoOperators():
        otel_torch.describe(model)
    span = exported().one("describe")
    assert span["torch.model.parameters"] == 18
    assert "0.5" not in span["torch.model.structure"]


def test_it_logs_while_tracing_is_off(log):
    otel_torch.describe(nn.Linear(1000, 2))
    assert "parameters: 2,002 (float32)" in log()


def test_the_manuals_example(traced_job):
    manual = (ROOT / "docs/reference/model.md").read_text()
    script, printed = re.findall(r"```(?:python|text)\n(.*?)```", manual, re.DOTALL)
    process, _ = traced_job(script)
    assert re.findall(r"rank 0: .*", process.stderr) == printed.splitlines()


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match=r"describe\(\) accepts a torch.nn.Module, not dict"):
        otel_torch.describe({})


def test_models_wrapped_before_instrumenting_are_described_once(traced_job):
    script = """
        import torch, torch.distributed as dist, otel_torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        from torch.nn.parallel import DistributedDataParallel
        from torch.testing._internal.distributed.fake_pg import FakeStore
        from tests.hooks.training import Transformer, instrument

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp"))
        replicated = DistributedDataParallel(Transformer(1))
        rootless = Transformer(3)
        for layer in rootless.layers:
            fully_shard(layer, mesh=mesh["dp"])
        both = Transformer()
        parallelize_module(both.head, mesh["tp"], ColwiseParallel())
        fully_shard(both.layers[0], mesh=mesh["dp"], reshard_after_forward=2)
        fully_shard(both, mesh=mesh["dp"])
        with torch.no_grad():
            replicated(torch.ones(1, 4))

        instrument()
        otel_torch.describe(both)
        for model in (replicated, rootless, both):
            with torch.no_grad():
                for _ in range(2):
                    model(torch.ones(1, 4))
    """
    _, spans = traced_job(script)
    both, replicated, rootless = spans.named("describe")
    assert replicated["torch.model.wrapper"] == "DistributedDataParallel"
    assert (rootless["torch.module.class"], rootless["torch.model.wrapper"]) == ("Block", "fully_shard")
    assert both["torch.model.wrapper"] == "fully_shard, tensor parallel"
    assert both["torch.model.device_mesh"] == "cpu (dp=4); cpu (dp=4, tp=2)"
    assert both["torch.model.reshard_after_forward"] == "False for the root; 2 for layers.0"
    assert both["torch.model.parameters"] == 110


@pytest.mark.simulator
def test_the_older_fsdp(traced_job):
    script = """
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy
        from tests.hooks.training import Block, Transformer, instrument

        instrument(skip=["gc", "collectives"])
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2)
        model = FullyShardedDataParallel(
            Transformer(),
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            mixed_precision=MixedPrecision(reduce_dtype=torch.bfloat16),
            use_orig_params=True,
            device_id=0,
        )
        model.eval()(torch.ones(1, 4, device="cuda"))
        dist.destroy_process_group()
    """
    _, spans = traced_job(script, env=simcuda.preload())
    assert spans.one("setup").tree() == "setup(init_process_group, FullyShardedDataParallel, describe)"
    assert settings_of(spans.one("describe")) == {
        "parameters": 110,
        "trainable_parameters": 110,
        "wrapper": "FullyShardedDataParallel",
        "device_mesh": "cuda (shard=2)",
        "reshard_after_forward": "True for layers.0-1; False for the root",
        "activation_checkpointing": False,
        "activation_cpu_offload": False,
        "mixed_precision": "reduce_dtype=bfloat16",
    }
