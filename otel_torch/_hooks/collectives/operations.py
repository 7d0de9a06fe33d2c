"""torch's communicating operators, and where each keeps the arguments that a span needs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

SEND, RECV, MONITORED_BARRIER = "send", "recv", "monitored_barrier"

# Each operator's span name, and the argument whose size is the span's bytes.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "allgather_": ("all_gather", 0),
    "_allgather_base_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "gather_": ("gather", 1),
    "gather_into_tensor_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "barrier": ("barrier", 0),
    "monitored_barrier_": (MONITORED_BARRIER, 0),
    "send": (SEND, 0),
    "recv_": (RECV, 0),
    "recv_any_source_": (RECV, 0),
}


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    name: str
    operator: Any
    carries_data: bool
    # Positions among the arguments.
    payload: int
    group: int
    async_op: int | None
    peer: int | None
    tag: int | None  # only sends and receives have one

    def is_async(self, args: tuple[Any, ...]) -> bool:
        """The dispatcher leaves out trailing arguments that equal their default, which here is true."""
        return self.async_op is None or len(args) <= self.async_op or bool(args[self.async_op])


def operations() -> Iterator[Operation]:
    """Those that this version of torch has."""
    for operator_name, (name, payload) in _OPERATORS.items():
        if packet := getattr(torch.ops.c10d, operator_name, None):
            at = {argument.name: index for index, argument in enumerate(packet.default._schema.arguments)}
            yield Operation(
                name,
                packet.default,
                carries_data=not name.endswith("barrier"),
                payload=payload,
                group=at["process_group"],
                async_op=at.get("async_op"),
                peer=at.get("dst", at.get("src")),
                tag=at.get("tag"),
            )


def first_tensor(payload: Any) -> torch.Tensor | None:
    while type(payload) is list:
        payload = payload[0] if payload else None
    return payload  # type: ignore[no-any-return]


def size_in_bytes(payload: Any) -> int:
    if type(payload) is list:
        return sum(map(size_in_bytes, payload))
    if payload.is_sparse:
        return size_in_bytes([payload._indices(), payload._values()])
    return payload.nbytes  # type: ignore[no-any-return]
