"""Span and attribute names. They are public: docs/spans.md describes each.

No attribute name may be a dotted prefix of another, because some stores refuse that.
"""

from typing import Final

SCOPE: Final = "otel_torch"


class Kind:
    """Values of `torch.kind`."""

    STEP: Final = "step"  # the root of a step's trace
    EVAL: Final = "eval"  # the root of an evaluation pass
    OTHER: Final = "other"  # the root of training work that no update followed
    RANK: Final = "rank"  # one rank's share of any of those three
    PHASE: Final = "phase"
    MODULE: Final = "module"
    COLLECTIVE: Final = "collective"
    RPC: Final = "rpc"
    OP: Final = "op"
    USER: Final = "user"
    SETUP: Final = "setup"
    PAUSE: Final = "pause"
    STALL: Final = "stall"


class Phase:
    """Names of the spans of kind `phase`."""

    DATA: Final = "data"
    FORWARD: Final = "forward"
    LOSS: Final = "loss"
    GRAPH: Final = "graph"
    BACKWARD: Final = "backward"
    OPTIMIZER: Final = "optimizer"


class Cause:
    """Values of `torch.pause.cause`."""

    GC: Final = "gc"
    COMPILE: Final = "compile"
    CHECKPOINT: Final = "checkpoint"
    LOADER_START: Final = "loader_start"


class Kept:
    """Values of `torch.kept`."""

    SLOW: Final = "slow"
    FAILED: Final = "failed"
    STALLED: Final = "stalled"


class Timing:
    """Values of `torch.timing`."""

    UPPER_BOUND: Final = "upper_bound"
    LAUNCH_ONLY: Final = "launch_only"


class Fallback:
    """Values of `torch.clock_fallback`."""

    CAPTURE: Final = "graph_capture"
    ERROR: Final = "device_error"
    NOT_IN_USE: Final = "device_not_in_use"
    POOL_EXHAUSTED: Final = "event_pool_exhausted"
    SHUTDOWN: Final = "shutdown"
    STALLED: Final = "device_stalled"
    UNSUPPORTED: Final = "unsupported_accelerator"


# On every span.
RANK: Final = "torch.rank"
NODE_ID: Final = "torch.node.id"
KIND: Final = "torch.kind"
CLOCK: Final = "torch.clock"
STEP: Final = "torch.step"

# On the resource, and on a process's topmost span in each trace.
RUN_ID: Final = "torch.run.id"
RUN_ATTEMPT: Final = "torch.run.attempt"
WORLD_SIZE: Final = "torch.world_size"
LOCAL_RANK: Final = "torch.local_rank"
NODE_RANK: Final = "torch.node.rank"
RANK_SOURCE: Final = "torch.rank_source"

# On rank spans.
PASS: Final = "torch.pass"  # the kind of the trace's root, which may never arrive
SAMPLE_EVERY: Final = "torch.sample_every"  # absent when 1
KEPT: Final = "torch.kept"  # why a trace was exported although sampling had passed it over
LEFT_OUT_SPANS: Final = "torch.left_out.spans"
LEFT_OUT_NS: Final = "torch.left_out.ns"
BATCH_SHAPE: Final = "torch.batch.shape"
LOSS: Final = "torch.loss"
LEARNING_RATE: Final = "torch.learning_rate"

# Times.
TIMING: Final = "torch.timing"
CLOCK_FALLBACK: Final = "torch.clock_fallback"  # why a span meant for the device has the host's times
DEVICE_NAME: Final = "torch.device.name"
DEVICE_STREAM: Final = "torch.device.stream"
DEVICE_QUEUE_NS: Final = "torch.device.queue_ns"
HOST_DURATION_NS: Final = "torch.host.duration_ns"
MEMORY_PEAK_BYTES: Final = "torch.memory.peak_bytes"

# On a span that stands for many calls.
CALLS: Final = "torch.calls"
BUSY_NS: Final = "torch.busy_ns"

MODULE_PATH: Final = "torch.module.path"
MODULE_CLASS: Final = "torch.module.class"
MODULE_PASS: Final = "torch.module.pass"  # forward, backward or recompute
OPTIMIZER_CLASS: Final = "torch.optimizer.class"
OPTIMIZER_CLOSURE: Final = "torch.optimizer.closure"  # forward and backward may lie inside
OPTIMIZER_SKIPPED: Final = "torch.optimizer.skipped"

COLLECTIVE_OP: Final = "torch.collective.op"
COLLECTIVE_GROUP: Final = "torch.collective.group"
COLLECTIVE_GROUP_SIZE: Final = "torch.collective.group_size"
COLLECTIVE_MESH_DIM: Final = "torch.collective.mesh_dim"
COLLECTIVE_SEQUENCE: Final = "torch.collective.sequence"
COLLECTIVE_BYTES: Final = "torch.collective.bytes"
COLLECTIVE_PEER: Final = "torch.collective.peer"  # global rank at the other end of a send or recv

RPC_SYSTEM: Final = "rpc.system.name"
RPC_METHOD: Final = "rpc.method"
RPC_CALLER: Final = "torch.rpc.caller"
RPC_CALLEE: Final = "torch.rpc.callee"
RPC_MODE: Final = "torch.rpc.mode"
RPC_PATH: Final = "torch.rpc.path"
RPC_DEPTH: Final = "torch.rpc.depth"
RPC_PARENT_SPAN_ID: Final = "torch.rpc.parent_span_id"

PAUSE_CAUSE: Final = "torch.pause.cause"
PAUSE_DETAIL: Final = "torch.pause.detail"  # a recompilation's reason, a collection's generation

# On what describe() records.
MODEL_STRUCTURE: Final = "torch.model.structure"
MODEL_PARAMETERS: Final = "torch.model.parameters"
MODEL_TRAINABLE_PARAMETERS: Final = "torch.model.trainable_parameters"
MODEL_WRAPPER: Final = "torch.model.wrapper"
MODEL_DEVICE_MESH: Final = "torch.model.device_mesh"
MODEL_RESHARD_AFTER_FORWARD: Final = "torch.model.reshard_after_forward"
MODEL_ACTIVATION_CHECKPOINTING: Final = "torch.model.activation_checkpointing"
MODEL_ACTIVATION_CPU_OFFLOAD: Final = "torch.model.activation_cpu_offload"
MODEL_MIXED_PRECISION: Final = "torch.model.mixed_precision"

# On stall spans, which last from the rank's last progress to the moment of the report.
STALL_OPEN_SPANS: Final = "torch.stall.open_spans"  # names, outermost first
STALL_COLLECTIVE_OP: Final = "torch.stall.collective.op"  # the last collective that the rank entered
STALL_COLLECTIVE_GROUP: Final = "torch.stall.collective.group"
STALL_COLLECTIVE_SEQUENCE: Final = "torch.stall.collective.sequence"
STALL_COLLECTIVE_PENDING: Final = "torch.stall.collective.pending"  # true if it has not completed
STACKTRACE: Final = "code.stacktrace"  # innermost frame last

ERROR_TYPE: Final = "error.type"
