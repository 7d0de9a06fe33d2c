"""What a process group is called on all of its ranks."""

from __future__ import annotations

from torch.distributed import ProcessGroup, distributed_c10d

from otel_torch._common.attributes import MAX_NAME, clean_text
from otel_torch._common.pending_calls import pack_ranks


def existing_groups() -> list[ProcessGroup]:
    """torch also lists a placeholder, for the groups that this rank is not in."""
    return [group for group in distributed_c10d._world.pg_group_ranks if isinstance(group, ProcessGroup)]


def group_name(group: ProcessGroup) -> str | None:
    """None for a group that was built by hand, past `torch.distributed`.

    Siblings that one call split off may share torch's name, so their lowest rank tells them apart.
    """
    ranks = distributed_c10d._world.pg_group_ranks.get(group)
    if not ranks:
        return None
    name, lowest = clean_text(group.group_name, MAX_NAME), min(ranks)
    return f"{name}@{lowest}" if lowest else name


def members(group: ProcessGroup) -> str:
    return pack_ranks(distributed_c10d._world.pg_group_ranks.get(group, ()))


def global_rank(group: ProcessGroup | None, rank: int) -> int | None:
    ranks = {} if group is None else distributed_c10d._world.pg_group_ranks.get(group, {})
    return next((in_job for in_job, in_group in ranks.items() if in_group == rank), None)
