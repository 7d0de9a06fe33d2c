"""Says which phase an outermost module call is, if any."""

from __future__ import annotations

from torch import fx, is_grad_enabled, nn

from otel_torch import _names
from otel_torch._caching import cached
from otel_torch._finished import Site
from otel_torch._hooks.batches import note_batch
from otel_torch._hooks.eager import is_plain_call
from otel_torch._hooks.wrappers import class_name, unwrap, wrapped_child
from otel_torch._names import Kind, Phase
from otel_torch._tracing.phases import PhaseSpan, begin_call, current_loop

_LOSS = Phase.LOSS


def span_of_call(module: nn.Module, inputs: object) -> PhaseSpan | None:
    site = _plain_site(type(module)) or _special_site(module)
    # A DataParallel's replica is part of another call.
    if site is None or "_is_replica" in module.__dict__ or not is_plain_call():
        return None
    loop = current_loop()
    if loop is None:
        return None
    if site.name is _LOSS:
        return begin_call(loop, site, False, False)
    training = module.training
    if not is_grad_enabled():
        return begin_call(loop, site, False, not training)
    span = begin_call(loop, site, training, False)
    if training and loop.pending is not None and not loop.pending.fetches:
        note_batch(loop, inputs)
    return span


@cached
def _plain_site(kind: type) -> Site | None:
    """None for a class whose instances have to be looked at."""
    is_lightning = hasattr(kind, "automatic_optimization")
    is_special = is_lightning or wrapped_child(kind) or issubclass(kind, fx.GraphModule)
    return None if is_special else _site(kind)


def _special_site(module: nn.Module) -> Site | None:
    inner = unwrap(module)
    if isinstance(inner, fx.GraphModule) and "compile_subgraph_reason" in vars(inner):
        return None  # part of a compiled function's call
    # Under Lightning's manual optimization the call holds the whole step. Its children are the phases.
    if vars(inner).get("_automatic_optimization") is False and is_grad_enabled():
        return None
    return _site(type(inner))


@cached
def _site(kind: type) -> Site:
    name = Phase.LOSS if issubclass(kind, nn.modules.loss._Loss) else Phase.FORWARD
    return Site(name, Kind.PHASE, {_names.MODULE_CLASS: class_name(kind)})
