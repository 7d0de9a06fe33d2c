"""Says which phase an outermost module call is, if any."""

from __future__ import annotations

from torch import fx, is_grad_enabled, nn

from otel_torch._common import names
from otel_torch._common.caching import cached
from otel_torch._common.compiling import never_compile
from otel_torch._common.names import Kind, Phase
from otel_torch._common.spans import SpanTemplate
from otel_torch._common.weak import WeakKeyDict
from otel_torch._hooks.batches import note_inputs
from otel_torch._hooks.eager import is_plain_call
from otel_torch._hooks.wrappers import class_name, unwrap, wrapped_child
from otel_torch._recording import events
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop
from otel_torch._recording.phases import begin_phase, tracer_for

# Modules whose calls a framework's hook has given another phase, such as a reference model.
named_modules: WeakKeyDict[nn.Module, SpanTemplate] = WeakKeyDict()


@never_compile
def begin_call(loop: Loop, module: nn.Module, inputs: object) -> LiveSpan | None:
    template, inner = _plain_template(type(module)), module
    if template is None:
        inner = unwrap(module)
        template = _special_template(inner)
    # A DataParallel's replica is part of another call.
    if template is None or "_is_replica" in module.__dict__ or not is_plain_call():
        return None
    tracer = tracer_for(loop)
    if tracer is None:
        return None
    # DeepSpeed's `eval()` changes only the module that it wraps.
    training = module.training and inner.training
    if not (training and is_grad_enabled()) and named_modules:
        template = named_modules.get(module) or template
    if template.name is Phase.LOSS or training != is_grad_enabled():
        return begin_phase(tracer, loop, template, events.CALL)
    if not training:
        return begin_phase(tracer, loop, template, events.INFERENCE)
    span = begin_phase(tracer, loop, template, events.FORWARD)
    if not loop.is_fed:
        note_inputs(span, inputs)
    return span


@cached
def _plain_template(kind: type) -> SpanTemplate | None:
    """None for a class whose instances have to be looked at."""
    is_lightning = hasattr(kind, "automatic_optimization")
    is_special = is_lightning or wrapped_child(kind) or issubclass(kind, fx.GraphModule)
    return None if is_special else _template(kind)


def _special_template(inner: nn.Module) -> SpanTemplate | None:
    if isinstance(inner, fx.GraphModule) and "compile_subgraph_reason" in vars(inner):
        return None  # part of a compiled function's call
    # Under Lightning's manual optimization the call holds the whole step. Its children are the phases.
    if vars(inner).get("_automatic_optimization") is False and is_grad_enabled():
        return None
    return _template(type(inner))


@cached
def _template(kind: type) -> SpanTemplate:
    name = Phase.LOSS if issubclass(kind, nn.modules.loss._Loss) else Phase.FORWARD
    return SpanTemplate(name, Kind.PHASE, {names.MODULE_CLASS: class_name(kind)})
