"""Set-up: joining the job, wrapping or sharding a model, and bringing it off the meta device."""

from __future__ import annotations

import functools
from itertools import chain
from typing import Any

from torch import nn

from otel_torch._common import names
from otel_torch._common.names import Kind
from otel_torch._common.spans import SpanTemplate
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.calls import spanning, wrap_inside
from otel_torch._hooks.eager import is_tracing
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.setup.first_forward import watch_first_forward
from otel_torch._hooks.wrappers import class_name, unwrap
from otel_torch._recording.context import current_span
from otel_torch._recording.loop import this_thread
from otel_torch._recording.setup import setup_in
from otel_torch._recording.spans import Block, PlacedBlock
from otel_torch._recording.tracer import active_for_hooks


def install(patches: Patches, settings: HookSettings) -> None:
    def in_c10d(module: Any) -> None:
        wrap_inside(patches, module.init_process_group, spanning(patches, _joining))

    def in_fsdp2(module: Any) -> None:
        wrap_inside(patches, module.fully_shard, spanning(patches, _sharding))

    def in_fsdp1(module: Any) -> None:
        patches.wrap(module.FullyShardedDataParallel, "__init__", spanning(patches, _wrapping_in_fsdp1))

    patches.wrap(nn.parallel.DistributedDataParallel, "__init__", spanning(patches, _wrapping_in_ddp))
    patches.wrap(nn.Module, "to_empty", spanning(patches, _materialising))
    patches.wrap(nn.Module, "load_state_dict", spanning(patches, _assigning))
    patches.when_imported("torch.distributed.distributed_c10d", in_c10d)
    patches.when_imported("torch.distributed.fsdp._fully_shard._fully_shard", in_fsdp2)
    patches.when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", in_fsdp1)
    watch_first_forward(patches)


def _joining(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block | None:
    return setup_part("init_process_group", None)


def _wrapping_in_ddp(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block | None:
    return setup_part("DistributedDataParallel", args[1] if args[1:] else kwargs.get("module"))


def _wrapping_in_fsdp1(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block | None:
    return setup_part("FullyShardedDataParallel", args[1] if args[1:] else kwargs.get("module"), series=True)


def _sharding(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block | None:
    return setup_part("fully_shard", args[0], series=True)


def _materialising(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block | None:
    module: nn.Module = args[0]
    tensors = chain(module.parameters(), module.buffers())
    if str(kwargs.get("device")) == "meta" or not any(tensor.is_meta for tensor in tensors):
        return None
    return setup_part("materialize", module, series=True)


def _assigning(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block | None:
    """`load_state_dict(..., assign=True)` is the other way off the meta device."""
    assigns = args[3] if args[3:] else kwargs.get("assign")
    return _materialising(args, {}) if assigns else None


def setup_part(name: str, module: object, series: bool = False) -> Block | None:
    tracer = None if this_thread.loop.nested or is_tracing() else active_for_hooks()
    if tracer is None:
        return None
    current = current_span()
    if type(current) is PlacedBlock and current.template.name == name:
        return None  # FSDP1 wraps the blocks while it wraps the model
    kind = class_name(type(unwrap(module))) if isinstance(module, nn.Module) else None
    return setup_in(tracer).part(_template(name, kind), series)


@functools.lru_cache(maxsize=256)
def _template(name: str, module_class: str | None) -> SpanTemplate:
    return SpanTemplate(name, Kind.SETUP, {names.MODULE_CLASS: module_class} if module_class else {})
