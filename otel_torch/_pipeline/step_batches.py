"""Works out from a step's spans what it trained on, and how many ranks trained on the same."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from otel_torch._common import names
from otel_torch._common.batches import BatchSize, batch_size
from otel_torch._common.names import Kind, Phase
from otel_torch._common.spans import SpanTemplate, Value
from otel_torch._recording.collectives import phase_around
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.phases import BACKWARD, DATA
from otel_torch._recording.tracer import Layout

# Mesh dimensions whose ranks all get the same batch, and parts of the names of those whose ranks do not.
_SAME_BATCH = ("tp", "tensor", "tensor_parallel", "cp", "context", "context_parallel")
_OWN_BATCH = ("dp", "ep", "data", "expert")
_REDUCTIONS = ("all_reduce", "reduce_scatter")
# A smaller reduction in forward is a loss or a count, and no activation.
_LEAST_ACTIVATION_BYTES = 128


class _Batches:
    size = BatchSize(None, None)
    count = 0
    # Of the first tensor in the largest batch.
    shape: tuple[int, ...] = ()

    def add(self, span: LiveSpan) -> None:
        for tensors in span.batches:
            size, shape = batch_size(tensors, span.loader_batch_size), tensors[0][1]
            self.size = self.size.plus(size) if self.count else size
            self.count += 1
            if not self.shape or prod(shape) > prod(self.shape):
                self.shape = shape


class StepBatches:
    """A step's fetches count. If they gave no tensors, the inputs of the module that it called first do."""

    _model: SpanTemplate | None = None
    _forwards = _backwards = 0
    # The size of the largest group that summed activations in forward, as tensor parallelism does.
    _summing_ranks = 1

    def __init__(self) -> None:
        self._fetched, self._inputs = _Batches(), _Batches()
        self._mesh: dict[Value, int] = {}

    def add(self, spans: Iterable[LiveSpan]) -> None:
        for span in spans:
            template = span.template
            if template is DATA:
                self._fetched.add(span)
            elif template is BACKWARD:
                self._backwards += 1
            elif span.batches:
                self._forwards += 1
                self._model = self._model or template
                if template is self._model:
                    self._inputs.add(span)
            elif template.kind == Kind.COLLECTIVE:
                self._add_collective(span)

    def attributes(self, layout: Layout, world_size: int) -> dict[str, Value]:
        batches = self._fetched if self._fetched.count else self._inputs
        found: dict[str, Value] = {names.BATCH_SHAPE: batches.shape} if batches.shape else {}
        # A model that is called more often than backward may see one batch twice, as a GAN's does.
        passes = max(1, self._backwards)
        if self._fetched.count or (batches.count == passes and not self._forwards % passes):
            counts = zip((names.SAMPLES, names.TOKENS), batches.size, strict=True)
            found.update((name, count) for name, count in counts if count is not None)
        most = world_size // (layout.data_parallel * layout.stages)
        if (replicas := min(most, max(self._summing_ranks, prod(self._mesh.values())))) > 1:
            found[names.BATCH_REPLICAS] = replicas
        if layout.stages > 1:
            found[names.PIPELINE_STAGE], found[names.PIPELINE_STAGES] = layout.stage, layout.stages
        return found

    def _add_collective(self, span: LiveSpan) -> None:
        shared = span.template.attributes
        dimension, size = (
            str(shared.get(names.COLLECTIVE_MESH_DIM, "")),
            shared.get(names.COLLECTIVE_GROUP_SIZE),
        )
        if not isinstance(size, int):
            return
        if dimension.lower() in _SAME_BATCH:
            self._mesh[dimension] = size
        elif (
            size > self._summing_ranks
            and span.template.name in _REDUCTIONS
            and phase_around(span) == Phase.FORWARD
        ):
            sent = (span.attributes or {}).get(names.COLLECTIVE_BYTES)
            is_large = isinstance(sent, int) and sent >= _LEAST_ACTIVATION_BYTES
            if is_large and not any(part in dimension.lower() for part in _OWN_BATCH):
                self._summing_ranks = size
