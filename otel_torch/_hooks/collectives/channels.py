"""What we keep for each process group and device. It holds no group alive: torch frees them by count."""

from __future__ import annotations

import weakref
from operator import methodcaller

import torch
from torch.distributed import ProcessGroup

from otel_torch import _names
from otel_torch._finished import Site, Value
from otel_torch._hooks.collectives import groups
from otel_torch._hooks.collectives.batches import Batches
from otel_torch._hooks.collectives.calls import Follower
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
        self, name: str | None, sequence: Sequence, follower: Follower, dimensions: MeshDimensions
    ) -> None:
        self.name = name
        self.sequence = sequence
        self.follower = follower
        self._dimensions = dimensions
        self.sites: dict[tuple[Operation, int | None, Layer | None], Site] = {}

    def site(self, group: ProcessGroup, operation: Operation, peer: int | None, layer: Layer | None) -> Site:
        site = self.sites.get((operation, peer, layer))
        if site is None:
            attributes: dict[str, Value | None] = {
                _names.COLLECTIVE_OP: operation.name,
                _names.COLLECTIVE_GROUP: self.name,
                _names.COLLECTIVE_GROUP_SIZE: group.size(),
                _names.COLLECTIVE_MESH_DIM: self._dimensions.name_of(group),
                _names.COLLECTIVE_PEER: None if peer is None else groups.global_rank(group, peer),
                _names.MODULE_PATH: layer and layer.path,
                _names.MODULE_CLASS: layer and layer.class_name,
            }
            known = {key: value for key, value in attributes.items() if value is not None}
            site = self.sites[operation, peer, layer] = Site(operation.name, _names.Kind.COLLECTIVE, known)
        return site


class Channels:
    def __init__(self, patches: Patches) -> None:
        self._waits = Waits(patches)
        self._batches = Batches(patches)
        self._dimensions = MeshDimensions(patches, on_change=self._forget_sites)
        self._older_than_us = weakref.WeakSet(groups.existing_groups())
        self._by_group: weakref.WeakKeyDictionary[ProcessGroup, dict[torch.device, Channel]]
        self._by_group = weakref.WeakKeyDictionary()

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
        return Channel(name, sequence, self._follower(group, backend, device), self._dimensions)

    def _follower(self, group: ProcessGroup, backend: str, device: torch.device) -> Follower:
        if backend == "gloo":
            return GlooFollower(group, self._waits, on_cpu=device.type == "cpu")
        if backend.startswith("nccl"):
            # Its successors, as nccl2, hold back only sends and receives.
            return NcclFollower(device.index, self._batches, batches_collectives=backend == "nccl")
        return Follower()

    def _forget_sites(self, group: ProcessGroup) -> None:
        for channel in self._by_group.get(group, {}).values():
            channel.sites.clear()

    def _sequence(self, group: ProcessGroup, backend: str, device: torch.device) -> Sequence:
        read_count = _count_reader(group, backend, device)
        seen_from_birth = group not in self._older_than_us
        if backend == "gloo":
            return GlooSequence(group, read_count)
        if backend.startswith("nccl"):
            return NcclSequence(seen_from_birth, read_count)
        return Sequence(seen_from_birth)


def _backend_name(group: ProcessGroup, device: torch.device) -> str:
    try:
        return str(group._get_backend(device).name())
    except RuntimeError:
        return ""  # a backend need not have one


def _count_reader(group: ProcessGroup, backend: str, device: torch.device) -> ReadCount:
    """A group passes on the count of its main backend, which is cheaper than finding that."""
    if group._get_backend_name() == backend:
        return methodcaller(_COUNT)
    return lambda group: getattr(group._get_backend(device), _COUNT)()
