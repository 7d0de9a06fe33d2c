"""How a model is run: its wrappers, mesh, resharding, checkpointing, offloading and precision.

Classes are known by name, so that nothing has to be imported.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from otel_torch._common import names
from otel_torch._hooks.describe.structure import Sizes, fold_names
from otel_torch._hooks.wrappers import wrapped_child

_WRAPPERS = {
    "DistributedDataParallel": "DistributedDataParallel",
    "DataParallel": "DataParallel",
    "FullyShardedDataParallel": "FullyShardedDataParallel",
    "FSDPModule": "fully_shard",
    "OptimizedModule": "torch.compile",
}
_DTYPES = ("param_dtype", "reduce_dtype", "output_dtype", "buffer_dtype")
_NONE = "none"

# Values, each with the path of the module that it holds for.
_Found: TypeAlias = Iterable[tuple[str, str]]


class Setting(NamedTuple):
    attribute: str
    value: str | bool | int
    remark: str = ""  # for the log alone


class _Part(NamedTuple):
    path: str
    module: Any
    classes: frozenset[str]  # torch's, among its bases


def find_settings(model: nn.Module) -> list[Setting]:
    parts = list(_parts(model, "", set()))
    count = Sizes(model).count(model)
    dtypes = _distinct(_short(parameter.dtype) for parameter in model.parameters())
    checkpointed = [part.path for part in parts if _is_checkpointed(part)]
    offloaded = [part.path for part in parts if "OffloadWrapper" in part.classes]
    return [
        Setting(names.MODEL_PARAMETERS, count.total, ", ".join(dtypes)),
        Setting(names.MODEL_TRAINABLE_PARAMETERS, count.trainable),
        Setting(names.MODEL_WRAPPER, ", ".join(_distinct(_wrappers(parts))) or _NONE),
        Setting(names.MODEL_DEVICE_MESH, "; ".join(_distinct(_meshes(model, parts))) or _NONE),
        Setting(names.MODEL_RESHARD_AFTER_FORWARD, _by_value(_resharding(parts)) or "False"),
        Setting(names.MODEL_ACTIVATION_CHECKPOINTING, bool(checkpointed), fold_names(checkpointed)),
        Setting(names.MODEL_ACTIVATION_CPU_OFFLOAD, bool(offloaded), fold_names(offloaded)),
        Setting(names.MODEL_MIXED_PRECISION, _precision(parts)),
    ]


def _parts(module: Any, path: str, seen: set[int]) -> Iterator[_Part]:
    """A wrapper has the same path as what it wraps."""
    seen.add(id(module))
    classes = frozenset(
        base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch.")
    )
    yield _Part(path or "the root", module, classes)
    for name, child in module._modules.items():
        if child is not None and id(child) not in seen:
            is_wrapped = name == wrapped_child(module.__class__)
            yield from _parts(child, path if is_wrapped else f"{path}.{name}".removeprefix("."), seen)


def _fsdp_groups(part: _Part) -> list[Any]:
    """What `fully_shard` keeps for the module's own parameters."""
    if "FSDPModule" not in part.classes:
        return []
    state = part.module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)  # several are possible in newer versions
    return [group for group in ([state._fsdp_param_group] if groups is None else groups) if group]


def _wrappers(parts: list[_Part]) -> Iterator[str]:
    sharded_over = 0
    for part in parts:
        yield from (name for kind, name in _WRAPPERS.items() if kind in part.classes)
        if vars(part.module).get("_compiled_call_impl") is not None:
            yield _WRAPPERS["OptimizedModule"]
        for group in _fsdp_groups(part):
            sharded_over = max(sharded_over, group.mesh_info.mesh.ndim)
            if type(group.offload_policy).__name__ == "CPUOffloadPolicy":
                yield "parameters offloaded to the CPU"
    if any(mesh.ndim > sharded_over for mesh in _parameter_meshes(parts[0].module)):
        yield "tensor parallel"


def _parameter_meshes(model: nn.Module) -> Iterator[Any]:
    return (parameter.device_mesh for parameter in model.parameters() if hasattr(parameter, "device_mesh"))


def _meshes(model: nn.Module, parts: list[_Part]) -> Iterator[str]:
    # While FSDP has them gathered, parameters are plain tensors.
    meshes = [*_parameter_meshes(model)] or [g.mesh_info.mesh for part in parts for g in _fsdp_groups(part)]
    for part in parts:
        module = part.module
        if "DistributedDataParallel" in part.classes:
            if vars(module).get("device_mesh") is not None:
                meshes.append(module.device_mesh)
            else:
                yield f"{module.device_type} (replicate={module.process_group.size()})"
        elif "FullyShardedDataParallel" in part.classes:
            across = vars(module).get("_inter_node_pg")
            replicas = f"replicate={across.size()}, " if across else ""
            yield f"{module.compute_device.type} ({replicas}shard={module.world_size})"
    for mesh in {id(mesh): mesh for mesh in meshes}.values():
        labels = [f"{name}=" for name in mesh.mesh_dim_names or ()] or [""] * mesh.ndim
        sizes = (f"{name}{size}" for name, size in zip(labels, mesh.shape, strict=True))
        yield f"{mesh.device_type} ({', '.join(sizes)})"


def _resharding(parts: list[_Part]) -> _Found:
    outermost = next((part for part in parts if "FSDPModule" in part.classes), None)
    for part in parts:
        if "FullyShardedDataParallel" in part.classes:
            strategy = part.module.sharding_strategy.name
            yield str(strategy in ("FULL_SHARD", "HYBRID_SHARD") and part is not parts[0]), part.path
        for group in _fsdp_groups(part):
            after = group.post_forward_mesh_info
            # Left to itself, the root stays gathered. FSDP settles that only at the first forward.
            if after is None or (
                part is outermost and part.module._get_fsdp_state()._auto_reshard_after_forward
            ):
                yield "False", part.path
            else:
                yield "True" if after.mesh is group.mesh_info.mesh else str(after.shard_mesh_size), part.path


def _is_checkpointed(part: _Part) -> bool:
    """By torch's wrapper or its composable function, or by the flag that Transformers' layers have."""
    state = vars(part.module)
    contract = sys.modules.get("torch.distributed._composable.contract")
    return (
        "CheckpointWrapper" in part.classes
        or (contract is not None and "checkpoint" in state.get(contract.REGISTRY_KEY, ()))
        or state.get("gradient_checkpointing") is True
    )


def _precision(parts: list[_Part]) -> str:
    found = []
    for part in parts:
        policies = [part.module._get_fsdp_state()._mp_policy] if _fsdp_groups(part) else []
        if part.classes & {"DistributedDataParallel", "FullyShardedDataParallel"}:
            policies.append(part.module.mixed_precision)
        for policy in policies:
            dtypes = {name: getattr(policy, name, None) for name in _DTYPES}
            found.append((", ".join(f"{n}={_short(d)}" for n, d in dtypes.items() if d) or _NONE, part.path))
    autocast = [
        f"{device} autocast to {_short(torch.get_autocast_dtype(device))}"
        for device in ("cuda", "cpu", "xpu")
        if torch.is_autocast_enabled(device)
    ]
    return "; ".join(text for text in (_by_value(found), *autocast) if text not in ("", _NONE)) or _NONE


def _by_value(found: _Found) -> str:
    """The value if all agree, else each with the modules that have it."""
    paths: dict[str, list[str]] = {}
    for value, path in found:
        paths.setdefault(value, []).append(path)
    if len(paths) <= 1:
        return next(iter(paths), "")
    commonest = sorted(paths, key=lambda value: -len(paths[value]))
    return "; ".join(f"{value} for {fold_names(_distinct(paths[value]))}" for value in commonest)


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def _short(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
