"""Sees through the modules that torch and DeepSpeed wrap a user's in."""

from __future__ import annotations

from torch import nn

from otel_torch._common.attributes import MAX_NAME, clean_text
from otel_torch._common.caching import cached

# By name, so that none has to be imported: each wrapper's class, and the child that it wraps.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "DeepSpeedEngine": "module",
}


def unwrap(module: nn.Module) -> nn.Module:
    while (name := wrapped_child(type(module))) and (child := module._modules.get(name)) is not None:
        module = child
    return module


@cached
def wrapped_child(kind: type) -> str | None:
    """The name of the child that this class of module only wraps."""
    ours = (base.__name__ for base in kind.__mro__ if base.__module__.startswith(("torch.", "deepspeed.")))
    return next((_WRAPPERS[name] for name in ours if name in _WRAPPERS), None)


def class_name(kind: type) -> str:
    """`fully_shard` gives a module a new class, FSDPBlock for Block."""
    if len(kind.__bases__) == 2 and kind.__bases__[0].__name__ == "FSDPModule":
        kind = kind.__bases__[1]
    return clean_text(kind.__name__, MAX_NAME)
