"""The notes that the training thread takes, and how they hang together.

A record points to its parent and to nothing else. Which trace that makes it part of is worked out later,
by `Tracer.locate`. A record belongs to the thread that began it until it is finished, then to the pipeline.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from opentelemetry.trace import SpanContext

from otel_torch._clocks.device import Timed
from otel_torch._clocks.marks import Mark
from otel_torch._finished import Attributes, Site
from otel_torch._tracing.ids import Key

if TYPE_CHECKING:
    from otel_torch._tracing.stretch import Stretch

# One of our spans, a stretch of a loop, the application's or a remote span, or nothing.
Parent: TypeAlias = "Record | Stretch | SpanContext | None"
# A moment on the host's clock and on the device's.
Instant: TypeAlias = tuple[int, Mark | None]


class Record(Timed):
    def __init__(self, site: Site, span_id: int, parent: Parent) -> None:
        self.fill(site, span_id)
        self.start_mark = self.end_mark = None
        self.parent = parent
        self.trace: Trace | None = None
        self.finished = False
        # Somebody else holds its id, so it has to be sent.
        self.exposed = False
        # It turned out to be nothing, as the fetch that finds a loader empty. Its children move up.
        self.discarded = False
        # The id of the span that takes its children, once it has been folded or left out.
        self.replaced_by = 0


class Trace:
    """This process's share of one trace."""

    def __init__(self) -> None:
        # `step`, `eval` or `other` if the ranks share the trace, each with a rank span as its `top`.
        self.kind: str | None = None
        # Names a shared trace alike on every rank. Unlike a step's number, it never repeats or changes.
        self.key: Key | None = None
        self.number: int | None = None
        self.numbered_by_hand: bool = False
        self.batch_shape: tuple[int, ...] = ()

        # The span under which all the others lie, if there is one.
        self.top: Record | None = None
        # The application's or the remote span above.
        self.above: SpanContext | None = None
        self.linked: Sequence[Parent] = ()
        # For every span, as an RPC's path.
        self.attributes: Attributes | None = None
        # For the rank span: values that are known only once the device has finished the step.
        self.late_attributes: Callable[[], Attributes] | None = None

        # Both are bound as late as can be, and then never change.
        self.trace_id: int = 0
        self.sampled: bool | None = None

        # Whether new spans on its loop's thread go into it.
        self.current: bool = False
        # Its true end is unknown, so it ends with its last span.
        self.ends_with_children: bool = False
        # Why it is exported whatever sampling says.
        self.kept: str | None = None
        # The pipeline's state for it.
        self.assembly: Any = None


def above(parent: Parent) -> Record | SpanContext | None:
    """The span that a child of `parent` hangs under, past stretches and discarded records."""
    while parent is not None and not isinstance(parent, SpanContext):
        if type(parent) is Record and not parent.discarded:
            break
        parent = parent.parent
    return parent


def nearest_record(parent: Parent) -> Record | None:
    """The same, if that is one of ours."""
    span = above(parent)
    return span if type(span) is Record else None
