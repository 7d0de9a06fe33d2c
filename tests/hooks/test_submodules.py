import copy
import dataclasses
import gc
import pickle
import threading
import time
import weakref
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import otel_torch
from tests import simcuda
from tests.hooks.training import Block, Transformer, instrument, train


class Model(nn.Module):
    """Its layers are the keyword arguments, and `run(model, x)` is its forward."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.run(self, x)


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, action):
        context.action = action
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.action()
        return gradient, None


def linear():
    return nn.Linear(4, 4)


@pytest.fixture
def step_of(exported):
    """Trains a model and an untraced copy, which must end up equal. Gives the trees of the two phases."""

    def run(model, depth=1, **options):
        plain = copy.deepcopy(model)
        expected = train(plain, **options)
        instrument(depth=depth, skip=["gc", "compile"])
        assert train(model, **options) == expected
        assert all(map(torch.equal, model.parameters(), plain.parameters()))
        spans = exported()
        for span in spans.of_kind("module"):
            assert span.parent.start <= span.start < span.end <= span.parent.end
            assert not span.error
        return spans.named("forward")[-1].tree(), spans.named("backward")[-1].tree()

    return run


def test_a_list_is_no_level(step_of, exported):
    assert step_of(Transformer()) == (
        "forward(embedding, layers.0, layers.1, head)",
        "backward(head, layers.1, layers.0, embedding)",
    )
    described = [
        (span["torch.module.path"], span["torch.module.class"], span["torch.module.pass"], span["torch.step"])
        for span in exported().named("layers.1")
    ]
    assert described == [("layers.1", "Block", "forward", 0), ("layers.1", "Block", "backward", 0)]


def test_deeper_levels_nest_and_wrappers_have_no_name(step_of):
    model = nn.DataParallel(nn.Sequential(nn.DataParallel(Block())))
    assert step_of(model, depth=3) == (
        "forward(0(0.attention, 0.mlp(0.mlp.0, 0.mlp.1)))",
        "backward(0(0.mlp(0.mlp.1, 0.mlp.0), 0.attention))",
    )


def test_backward_time_goes_to_the_layer_that_took_it(step_of, exported):
    moments = []

    def pause():
        moments.append(time.time_ns())
        time.sleep(0.03)

    slow = Model(lambda m, x: InBackward.apply(m.inner(x), pause), inner=linear())

    def run(model, x):
        shared = model.first(x)
        return model.left(shared) + model.slow(shared) + model.right(shared)

    step_of(Model(run, first=linear(), left=linear(), slow=slow, right=linear()))
    layers = exported().one("backward").children
    halfway = moments[-1] + 15_000_000
    assert [span.name for span in layers if span.start < halfway < span.end] == ["slow"]
    assert len(layers) == 4


def test_in_place_operations_on_inputs_outputs_and_views(step_of):
    def run(model, x):
        y = model.relu(model.first(x))
        z = model.view(y)
        z += 1
        return model.last(z.reshape(3, 4)).mul_(2)

    view = Model(lambda m, x: m.inner(x).view(-1), inner=linear())
    model = Model(run, first=linear(), relu=nn.ReLU(inplace=True), view=view, last=linear())
    assert step_of(model)[1] == "backward(last, view, relu, first)"


@dataclasses.dataclass(slots=True)
class Output:
    hidden: torch.Tensor
    cache: object = None


def holding_itself(x):
    items = [x]
    items += [items] * 3
    return items


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: {"a": [None, {"b": x}]}, lambda out: out["a"][1]["b"]),
        (Output, lambda out: out.hidden),
        (namedtuple("Pair", "hidden other", defaults=[1]), lambda out: out.hidden),
        (holding_itself, lambda out: out[0]),
        (lambda x: (x, x.detach().requires_grad_().exp()), lambda out: out[0]),
    ],
    ids=["dict", "dataclass", "namedtuple", "cycle", "unused"],
)
def test_outputs_of_every_shape(step_of, pack, unpack):
    packed = []

    def run(model, x):
        output = model.packs(model.first(x))
        assert output is packed.pop()
        return unpack(output)

    packs = Model(lambda m, x: packed.append(pack(m.inner(x))) or packed[-1], inner=linear())
    assert step_of(Model(run, first=linear(), packs=packs))[1] == "backward(packs, first)"


def test_a_shared_module_has_a_span_for_each_call(step_of):
    shared = linear()
    assert step_of(nn.Sequential(shared, nn.Identity(), shared)) == ("forward(0, 1, 0)", "backward(0, 0)")


def test_frozen_layers_with_lora(step_of):
    def lora():
        parts = {"base": linear().requires_grad_(False), "a": nn.Linear(4, 1), "b": nn.Linear(1, 4)}
        return Model(lambda m, x: m.base(x) + m.b(m.a(x)), **parts)

    model = nn.Sequential(linear().requires_grad_(False), lora(), lora())
    assert step_of(model, depth=2)[1] == "backward(2(2.b, 2.a, 2.base), 1(1.b, 1.a))"


RECOMPUTE = "block (recompute)(block.attention (recompute), block.mlp (recompute))"


@pytest.mark.parametrize(
    ("wrapped", "reentrant", "expected"),
    [
        (False, False, f"block(block.mlp({RECOMPUTE}), block.attention)"),
        (True, False, f"block(block.mlp({RECOMPUTE}), block.attention)"),
        (False, True, f"{RECOMPUTE}, block(block.mlp, block.attention)"),
        (True, True, f"block({RECOMPUTE}, block.mlp, block.attention)"),
    ],
)
def test_recomputation_is_labelled_and_no_error(step_of, exported, wrapped, reentrant, expected):
    if wrapped:
        block = checkpoint_wrapper(Block(), CheckpointImpl["REENTRANT" if reentrant else "NO_REENTRANT"])
        model = Model(lambda m, x: m.block(m.first(x)), first=linear(), block=block)
    else:
        run = lambda m, x: checkpoint(m.block, m.first(x), use_reentrant=reentrant)  # noqa: E731
        model = Model(run, first=linear(), block=Block())
    assert step_of(model, depth=2) == (
        "forward(first, block(block.attention, block.mlp))",
        f"backward({expected}, first)",
    )
    span = exported().one("block (recompute)")
    assert (span["torch.module.path"], span["torch.module.pass"]) == ("block", "recompute")


def test_gradients_of_inputs_a_second_backward_and_another_thread(exported):
    instrument(depth=1)
    model, x = nn.Sequential(linear(), linear()), torch.ones(4, requires_grad=True)
    with otel_torch.step():
        loss = model(x).sum()
        torch.autograd.grad(loss, x, retain_graph=True)
        thread = threading.Thread(target=loss.backward)
        thread.start()
        thread.join()
    assert exported().trees() == ["step(rank 0(forward(0, 1), backward(1, 0), backward(1, 0)))"]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failure_leaves_nothing_open(exported, error):
    def fail(*_):
        raise error

    instrument(depth=1)
    for run in (fail, lambda m, x: InBackward.apply(m.inner(x), fail)):
        with pytest.raises(error), otel_torch.step():
            train(nn.Sequential(Model(run, inner=linear())))
    with otel_torch.step():
        train(nn.Sequential(linear()))

    spans = exported()
    assert [span.tree() for span in spans.of_kind("rank")] == [
        "rank 0(forward(0))",
        "rank 0(forward(0), backward(0))",
        "rank 0(forward(0), backward(0), optimizer)",
    ]
    assert spans.named("0")[0]["error.type"] == error.__name__
    assert spans.named("0")[2]["torch.timing"] == "upper_bound"


def test_activations_die_without_the_collector(exported):
    activations = []

    def run(model, x):
        x = model.inner(x).exp()
        activations.append(weakref.ref(x.untyped_storage()))
        return x * x

    model = nn.Sequential(
        linear(), checkpoint_wrapper(Model(run, inner=linear())), Model(run, inner=linear())
    )
    train(copy.deepcopy(model))
    instrument(depth=2)
    activations.clear()
    gc.disable()
    try:
        train(model, [torch.ones(3, 4)] * 5)
        model(torch.ones(3, 4))
        assert len(activations) == 17
        assert not any(activation() for activation in activations)
    finally:
        gc.enable()


def test_the_model_is_untouched_and_may_change(exported):
    model = Transformer(1)
    before = pickle.dumps(model), nn.Module.__call__
    instrument(depth=2)
    model(torch.ones(4))
    assert pickle.dumps(model) == before[0]
    model.head = nn.Tanh()
    model(torch.ones(4))
    otel_torch.uninstrument()
    assert nn.Module.__call__ is before[1]
    assert [span["torch.module.class"] for span in exported().named("head")] == ["Linear", "Tanh"]


def test_fused_inference_is_kept(exported):
    model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)).eval()
    instrument(depth=2)
    with torch.no_grad():
        model(torch.ones(1, 2, 4))
    # The unfused path would have called the layer's own submodules.
    assert exported().one("forward").tree() == "forward(0)"


def test_tracing_and_exporting_give_no_spans(exported):
    model, x = Transformer(1), torch.ones(4)
    plain = str(torch.export.export(model, (x,)).graph)
    instrument(depth=2, skip=["gc", "compile"])
    assert str(torch.export.export(model, (x,)).graph) == plain
    if hasattr(torch.jit, "trace"):
        torch.jit.trace(model, x, check_trace=False)
    assert not exported().of_kind("module")


@pytest.mark.parametrize("whole", [True, False])
def test_compiled_graphs_are_the_same(exported, caplog, whole):
    def graphs():
        seen = []
        torch.compiler.reset()
        options = {"backend": lambda graph, _: seen.append(graph.code) or graph, "fullgraph": True}
        model = Transformer(10)
        for index, layer in enumerate([] if whole else model.layers):
            model.layers[index] = torch.compile(layer, **options)
        train(torch.compile(model, **options) if whole else model, [torch.ones(3, 4)] * 2)
        return seen

    plain = graphs()
    instrument(depth=2)
    assert graphs() == plain
    assert len(plain) == 1
    assert len(exported().of_kind("module")) == (0 if whole else 2 * 2 * 12)
    assert ("inside a compiled graph have no spans" in caplog.text) == whole


def test_without_the_forward_hook_it_says_so(exported, caplog):
    instrument(depth=1, skip=["forward"])
    train(Transformer())
    assert not exported().of_kind("module")
    assert "depth needs the forward hook" in caplog.text


@pytest.mark.simulator
def test_on_a_device_backward_runs_on_autograds_threads(traced_job):
    script = """
        import threading, torch
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
        from tests.hooks.training import instrument
        from tests.simcuda import controls

        class Work(torch.autograd.Function):
            @staticmethod
            def forward(context, x, ms):
                controls.kernel(ms * 1_000_000)
                context.ms = ms
                context.save_for_backward(x)
                return x.clone()

            @staticmethod
            def backward(context, gradient):
                assert threading.current_thread() is not threading.main_thread()
                context.saved_tensors
                controls.kernel(2 * context.ms * 1_000_000)
                return gradient, None

        class Layer(torch.nn.Module):
            def __init__(self, ms):
                super().__init__()
                self.ms, self.weight = ms, torch.nn.Parameter(torch.ones(4, device="cuda"))

            def forward(self, x):
                return Work.apply(x + self.weight, self.ms)

        model = torch.nn.Sequential(Layer(100), checkpoint_wrapper(Layer(300)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        x = torch.ones(4, device="cuda")
        instrument(depth=1)
        controls.kernel(60_000_000_000)
        model(x).sum().backward()
        optimizer.step()
        assert controls.state.host_syncs == 0
        controls.drain()
    """
    _, spans = traced_job(script, env=simcuda.preload())
    assert spans.trees() == ["step(rank 0(forward(0, 1), backward(1(1 (recompute)), 0), optimizer))"]
    layers = spans.of_kind("module")
    assert {span["torch.clock"] for span in layers} == {"cuda"}
    assert [span.ms for span in layers] == pytest.approx([100, 300, 900, 300, 200], abs=2)
