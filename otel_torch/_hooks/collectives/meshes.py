"""Which dimension of a device mesh a process group is."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from otel_torch._common import compiling
from otel_torch._common.attributes import MAX_NAME, clean_text
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._common.weak import WeakKeyDict
from otel_torch._hooks.collectives.groups import existing_groups
from otel_torch._hooks.patches import Patches

# How a mesh describes a group that it made for a dimension with a name.
_DESCRIPTION = re.compile(r"mesh_(?!default$|dim_\d+$)(.+)")


class MeshDimensions:
    """A dimension that spans the job gets the default group, which does not say so. Only its mesh knows."""

    def __init__(self, patches: Patches, on_change: Callable[[ProcessGroup], None]) -> None:
        self._names: WeakKeyDict[ProcessGroup, set[str]] = WeakKeyDict()
        self._on_change = on_change
        patches.wrap(DeviceMesh, "__init__", self._wrap)

    def name_of(self, group: ProcessGroup) -> str | None:
        """None also where meshes share the group under different names."""
        described = _DESCRIPTION.fullmatch(group.group_desc)
        names = {described[1]} if described else self._names.get(group) or set()
        return clean_text(min(names), MAX_NAME) if len(names) == 1 else None

    def _wrap(self, initialise: Callable[..., None]) -> Callable[..., None]:
        def wrapper(mesh: DeviceMesh, /, *args: Any, **kwargs: Any) -> None:
            initialise(mesh, *args, **kwargs)
            if not compiling.is_dynamo_compiling():
                self._note(mesh)

        return wrapper

    @never_compile
    def _note(self, mesh: DeviceMesh) -> None:
        try:
            # A slice of a mesh has no groups yet, and will have none that is new.
            names = dict(zip(getattr(mesh, "_dim_group_names", ()), mesh.mesh_dim_names or (), strict=False))
            for group in existing_groups() if names else ():
                if group.group_name in names:
                    self._names.setdefault(group, set()).add(str(names[group.group_name]))
                    self._on_change(group)
        except Exception:
            report_fault("reading a device mesh")
