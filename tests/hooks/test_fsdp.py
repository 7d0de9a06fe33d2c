"""Set-up, the description and layers together, on real ranks under FSDP2 with activation checkpointing."""

from tests.hooks.test_describe import settings_of
from tests.hooks.test_setup import timings

SCRIPT = """
    import json, torch, otel_torch
    from torch import distributed as dist
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.device_mesh import init_device_mesh
    from tests.hooks.training import Transformer, instrument, loader, train

    def main():
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        def build():
            with torch.device("meta"):
                model = Transformer()
            options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
            for index, layer in enumerate(model.layers):
                model.layers[index] = fully_shard(checkpoint_wrapper(layer), **options)
            fully_shard(model, **options).to_empty(device="cpu")
            torch.manual_seed(dist.get_rank())
            for parameter in model.parameters():
                parameter.detach().to_local().normal_()
            return model

        otel_torch.configure(log_level="INFO")
        instrument(depth=1)
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
        model = build()
        traced = train(model, loader(3))
        otel_torch.uninstrument()
        assert fully_shard.state(model) is not None
        print(json.dumps([traced, train(build(), loader(3)), list(model.state_dict())]))
        dist.destroy_process_group()

    main()
"""


def modules_in(span):
    return [child for child in span.children if child.kind == "module"]


def test_fsdp2_with_activation_checkpointing(traced_job):
    ranks, spans = traced_job(SCRIPT, ranks=2)
    assert not [span for span in spans if span.error]
    for rank, process in enumerate(ranks):
        traced, plain, keys = process.result
        assert traced == plain
        assert "layers.0.attention.weight" in keys
        own = type(spans)(span for span in spans if span["torch.rank"] == rank)

        parts = [span.name for span in own.one("setup").children]
        assert parts == ["init_process_group", *["fully_shard"] * 3, "materialize", "describe"]
        assert timings(process.stderr) == [
            f"rank {rank}: init_process_group took T",
            f"rank {rank}: fully_shard took T in 3 calls",
            f"rank {rank}: materialize took T",
        ]
        assert f"rank {rank}: activation_checkpointing: True (layers.0-1)\n" in process.stderr
        assert settings_of(own.one("describe")) == {
            "parameters": 110,
            "trainable_parameters": 110,
            "wrapper": "fully_shard",
            "device_mesh": "cpu (dp=2)",
            "reshard_after_forward": "True for layers.0-1; False for the root",
            "activation_checkpointing": True,
            "activation_cpu_offload": False,
            "mixed_precision": "param_dtype=bfloat16, reduce_dtype=float32",
        }

        layers = ["embedding", "layers.0", "layers.1", "head"]
        assert [[span.name for span in modules_in(phase)] for phase in own.named("forward")] == [layers] * 3
        backward = [[span.name for span in modules_in(phase)] for phase in own.named("backward")]
        assert backward == [layers[::-1]] * 3
        assert [span.parent.name for span in own.named("layers.1 (recompute)")] == ["layers.1"] * 3
        assert {span["torch.module.class"] for span in own.named("layers.0")} == {"Block"}
