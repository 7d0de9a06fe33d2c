"""What we keep for each process group and device. It holds no group alive: torch frees them by count."""

from __future__ import annotations

import weakref
from operator import methodcaller

import torch
from torch.distributed import ProcessGroup

from otel_torch._common import names
from otel_torch._common.interrupts import reraise_interrupt
from otel_torch._common.spans import SpanTemplate, Value
from otel_torch._common.weak import WeakKeyDict
from otel_torch._hooks.collectives import groups
from otel_torch._hooks.collectives.batches import Batches
from otel_torch._hooks.collectives.calls import Follower, UnsupportedFollower
from otel_torch._hooks.collectives.fsdp import Layer
from otel_torch._hooks.collectives.gloo import GlooFollower
from otel_torch._hooks.collectives.meshes import MeshDimensions
from otel_torch._hooks.collectives.nccl import NcclFollower
from otel_torch._hooks.collectives.operations import Operation
from otel_torch._hooks.collectives.sequences import GlooSequence, NcclSequence, ReadCount, Sequence
from otel_torch._hooks.collectives.waits import Waits
from otel_torch._hooks.patches import Patches

_COUNT = "_get_sequence_number_for_group"


class Channel:
    """The calls on one group with tensors of one device."""

    def __init__(
        self, name: str | None, ranks: str, sequence: Sequence, follower: Follower, dimensions: MeshDimensions
    ) -> None:
        self.name = name
        self.ranks = ranks
        self.sequence = sequence
        self.follower = follower
        self._dimensions = dimensions
        self.templates: dict[tuple[Operation, int | None, Layer | None], SpanTemplate] = {}

    def template(
        self, group: ProcessGroup, operation: Operation, peer: int | None, layer: Layer | None
    ) -> SpanTemplate:
        template = self.templates.get((operation, peer, layer))
        if template is None:
            attributes: dict[str, Value | None] = {
                names.COLLECTIVE_OP: operation.name,
                names.COLLECTIVE_GROUP: self.name,
                names.COLLECTIVE_GROUP_SIZE: group.size(),
                names.COLLECTIVE_MESH_DIM: self._dimensions.name_of(group),
                names.COLLECTIVE_PEER: None if peer is None else groups.global_rank(group, peer),
                names.MODULE_PATH: layer and layer.path,
                names.MODULE_CLASS: layer and layer.class_name,
            }
            known = {key: value for key, value in attributes.items() if value is not None}
            template = self.templates[operation, peer, layer] = SpanTemplate(
                operation.name, names.Kind.COLLECTIVE, known
            )
        return template


class Channels:
    def __init__(self, patches: Patches) -> None:
        self._waits = Waits(patches)
        self._batches = Batches(patches)
        self._dimensions = MeshDimensions(patches, on_change=self._forget_templates)
        self._older_than_us = [weakref.ref(group) for group in groups.existing_groups()]
        self._by_group: WeakKeyDict[ProcessGroup, dict[torch.device, Channel]]
        self._by_group = WeakKeyDict()

    def find(self, group: ProcessGroup, device: torch.device) -> Channel | None:
        """None if nothing will be sent: the tensors are fake or meta, or torch is about to refuse them."""
        try:
            return self._by_group[group][device]
        except KeyError:
            if device.type not in {served.type for served in group._device_types} - {"meta"}:
                return None
            channels = self._by_group.setdefault(group, {})
            return channels.setdefault(device, self._open(group, device, list(channels.values())))

    def _open(self, group: ProcessGroup, device: torch.device, others: list[Channel]) -> Channel:
        backends = {served.type: _backend_name(group, served) for served in group._device_types}
        backend, is_mixed = backends[device.type], len(set(backends.values())) > 1
        name = groups.group_name(group)
        if name is not None and is_mixed and device.type == "cpu":
            name += ":cpu"  # each backend counts its own calls

        sequence = next((other.sequence for other in others if other.name == name), None)
        if sequence is None:
            sequence = self._sequence(group, backend, device) if name else Sequence(False)
        follower = self._follower(group, backend, device)
        return Channel(name, groups.members(group), sequence, follower, self._dimensions)

    def _follower(self, group: ProcessGroup, backend: str, device: torch.device) -> Follower:
        if backend == "gloo":
            return GlooFollower(group, self._waits, on_cpu=device.type == "cpu")
        if backend.startswith("nccl"):
            return NcclFollower(device.index, self._batches, backend)
        return Follower() if device.type in ("cpu", "cuda") else UnsupportedFollower()

    def _forget_templates(self, group: ProcessGroup) -> None:
        for channel in (self._by_group.get(group) or {}).values():
            channel.templates.clear()

    def _sequence(self, group: ProcessGroup, backend: str, device: torch.device) -> Sequence:
        read_count = _count_reader(group, backend, device)
        seen_from_birth = weakref.ref(group) not in self._older_than_us
        if backend == "gloo":
            return GlooSequence(group, read_count)
        if backend.startswith("nccl"):
            return NcclSequence(seen_from_birth, read_count)
        return Sequence(seen_from_birth)


def _backend_name(group: ProcessGroup, device: torch.device) -> str:
    try:
        return str(group._get_backend(device).name())
    except RuntimeError:
        reraise_interrupt()
        return ""  # a backend need not have one


def _count_reader(group: ProcessGroup, backend: str, device: torch.device) -> ReadCount:
    """A group passes on the count of its main backend, which is cheaper than finding that."""
    if group._get_backend_name() == backend:
        return methodcaller(_COUNT)
    return lambda group: getattr(group._get_backend(device), _COUNT)()
