"""Span and attribute names. They are public: docs/reference/spans.md describes each.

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
    GENERATION: Final = "generation"
    MODULE: Final = "module"
    COLLECTIVE: Final = "collective"
    RPC: Final = "rpc"
    OP: Final = "op"
    USER: Final = "user"
    SETUP: Final = "setup"
    PAUSE: Final = "pause"
    DUMP: Final = "dump"  # one rank's Flight Recorder dump; only the report makes these
    STALL: Final = "stall"
    UNSAMPLED: Final = "unsampled"  # the steps after a rank's last exported one
    PROCESS: Final = "process"  # how a process ended, or where it was when last heard from


class Phase:
    """Names of the spans of kind `phase`."""

    DATA: Final = "data"
    FORWARD: Final = "forward"
    LOSS: Final = "loss"
    GRAPH: Final = "graph"
    BACKWARD: Final = "backward"
    OPTIMIZER: Final = "optimizer"
    # Under TRL's trainers.
    PREPARE: Final = "prepare"
    ROLLOUT: Final = "rollout"
    REWARD: Final = "reward"
    REFERENCE: Final = "reference"
    CLIP: Final = "clip_gradients"
    LOG: Final = "log"


class Generation:
    """Names of the spans of kind `generation`."""

    GENERATE: Final = "generate"
    PREFILL: Final = "prefill"
    DECODE: Final = "decode"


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
    NOT_FINITE: Final = "not_finite"


class LoaderEnd:
    """Values of `torch.stall.loader.end`."""

    EXHAUSTED: Final = "exhausted"
    LEFT: Final = "left"  # the loop let go of it before that


class Outcome:
    """Values of `torch.process.outcome`."""

    RUNNING: Final = "running"
    FROZEN: Final = "frozen"  # it exists, and none of its Python threads runs
    FINISHED: Final = "finished"
    EXCEPTION: Final = "exception"
    EXIT: Final = "exit"
    KILLED: Final = "killed"
    UNKNOWN: Final = "unknown"  # it is gone without a word, and yet its command succeeded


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

# On the resource only.
TORCH_VERSION: Final = "torch.version"
CUDA_VERSION: Final = "torch.cuda_version"

# On rank spans.
PASS: Final = "torch.pass"  # the kind of the trace's root, which may never arrive
SAMPLE_EVERY: Final = "torch.sample_every"  # absent when 1
KEPT: Final = "torch.kept"  # why a trace was exported although sampling had passed it over
LEFT_OUT_SPANS: Final = "torch.left_out.spans"
LEFT_OUT_NS: Final = "torch.left_out.ns"
BATCH_SHAPE: Final = "torch.batch.shape"
LOSS: Final = "torch.loss"
LEARNING_RATE: Final = "torch.learning_rate"
SAMPLES: Final = "torch.samples"
TOKENS: Final = "torch.tokens"
FLOPS: Final = "torch.flops"
PEAK_FLOPS: Final = "torch.peak_flops"
BATCH_REPLICAS: Final = "torch.batch.replicas"  # ranks of this stage that have the same batch; absent when 1
PIPELINE_STAGE: Final = "torch.pipeline.stage"
PIPELINE_STAGES: Final = "torch.pipeline.stages"
RECORDED: Final = "torch.recorded"  # followed by a dot and any other name that record() was given
STACKS: Final = "torch.stacks"

# On a step's rank span, when they have changed.
HOST_BYTES: Final = "torch.memory.host_bytes"
HOST_LIMIT_BYTES: Final = "torch.memory.host_limit_bytes"
HOST_FREE_BYTES: Final = "torch.memory.host_free_bytes"
DEVICE_ALLOCATED_BYTES: Final = "torch.memory.allocated_bytes"
DEVICE_RESERVED_BYTES: Final = "torch.memory.reserved_bytes"
DEVICE_LIMIT_BYTES: Final = "torch.memory.device_limit_bytes"
CPU_CORES: Final = "torch.cpu.cores"
CPU_THREADS: Final = "torch.cpu.threads"
CPU_BUSY_SHARE: Final = "torch.cpu.busy_share"
CPU_WAIT_SHARE: Final = "torch.cpu.wait_share"
CPU_THROTTLED_SHARE: Final = "torch.cpu.throttled_share"
GPU_UUID: Final = "torch.gpu.uuid"
GPU_CLOCK_MHZ: Final = "torch.gpu.clock_mhz"
GPU_MAX_CLOCK_MHZ: Final = "torch.gpu.max_clock_mhz"
GPU_THROTTLE_REASONS: Final = "torch.gpu.throttle_reasons"
GPU_TEMPERATURE_C: Final = "torch.gpu.temperature_c"
GPU_POWER_W: Final = "torch.gpu.power_w"
GPU_CORRECTED_ERRORS: Final = "torch.gpu.corrected_errors"
GPU_UNCORRECTED_ERRORS: Final = "torch.gpu.uncorrected_errors"
GPU_PCIE_REPLAYS: Final = "torch.gpu.pcie_replays"
LAUNCH_BLOCKING: Final = "torch.cuda_launch_blocking"
LOADER_WORKERS: Final = "torch.loader.workers"

# On a slow span: the line that took most of its time.
CODE_FUNCTION: Final = "code.function.name"
CODE_FILE: Final = "code.file.path"
CODE_LINE: Final = "code.line.number"

# On a step's rank span, about the rank's steps that were not exported since its previous exported step.
# Also on the span of kind `unsampled`.
UNSAMPLED_STEPS: Final = "torch.unsampled.steps"
UNSAMPLED_TOTAL_NS: Final = "torch.unsampled.total_ns"
UNSAMPLED_MEDIAN_NS: Final = "torch.unsampled.median_ns"
UNSAMPLED_SPAN_NAMES: Final = "torch.unsampled.span_names"  # "KIND/NAME" of the rank spans' direct children
UNSAMPLED_SPAN_NS: Final = "torch.unsampled.span_ns"  # the total time in each, in the same order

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

SHARED_SOURCE: Final = "torch.data.shared_source"  # one pipeline feeds all ranks, as in Ray Data
MODULE_PATH: Final = "torch.module.path"
MODULE_CLASS: Final = "torch.module.class"
MODULE_PASS: Final = "torch.module.pass"  # forward, backward or recompute
ANOMALY_MODE: Final = "torch.anomaly_mode"
OPTIMIZER_CLASS: Final = "torch.optimizer.class"
OPTIMIZER_CLOSURE: Final = "torch.optimizer.closure"  # forward and backward may lie inside
OPTIMIZER_SKIPPED: Final = "torch.optimizer.skipped"

# On `generate`. All but the last are OpenTelemetry's names.
OPERATION: Final = "gen_ai.operation.name"
REQUEST_MODEL: Final = "gen_ai.request.model"
INPUT_TOKENS: Final = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS: Final = "gen_ai.usage.output_tokens"
TIME_TO_FIRST_TOKEN: Final = "gen_ai.response.time_to_first_chunk"  # seconds
SEQUENCES: Final = "torch.generation.sequences"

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
STALL_CALLS: Final = "torch.stall.calls"  # the unfinished collectives, sends and receives, as JSON
STALL_GROUPS: Final = "torch.stall.groups"  # each group's members and latest collective, as JSON
STALL_LOADER_BATCHES: Final = "torch.stall.loader.batches"  # fetched for training in this epoch
STALL_LOADER_END: Final = "torch.stall.loader.end"  # one of `LoaderEnd`, once the epoch is over
STALL_LOADER_PREVIOUS: Final = "torch.stall.loader.previous_batches"  # in the epoch before
DUMP_RUNS_AHEAD: Final = "torch.dump.runs_ahead"  # the dump's calls are queued on a device
STALL_COLLECTIVE_OP: Final = "torch.stall.collective.op"  # the oldest unfinished collective, else the last
STALL_COLLECTIVE_GROUP: Final = "torch.stall.collective.group"
STALL_COLLECTIVE_SEQUENCE: Final = "torch.stall.collective.sequence"
STALL_COLLECTIVE_PENDING: Final = "torch.stall.collective.pending"  # true if it has not completed
STACKTRACE: Final = "code.stacktrace"  # innermost frame last

# On process spans, which also have a stall's attributes if the process had been quiet for a second.
PROCESS_OUTCOME: Final = "torch.process.outcome"
PROCESS_EXIT_CODE: Final = "torch.process.exit_code"  # minus the signal, if one ended it
PROCESS_STOPPED: Final = "torch.process.stopped"  # whether its launcher ended it; absent if unknown
PROCESS_HANDLING: Final = "torch.process.handling"  # the exception that it was cleaning up after
PROCESS_HANDLING_STACK: Final = "torch.process.handling_stack"
PROCESS_WAS_FROZEN: Final = "torch.process.was_frozen"  # no Python thread was running
PROCESS_UNTRACED: Final = "torch.process.untraced"  # it is a command that failed before anything was traced
PROCESS_PHASE: Final = "torch.process.phase"
PROCESS_AFTER_PHASE: Final = "torch.process.after_phase"  # the last one, if it was in none
EXCEPTION_TYPE: Final = "exception.type"
EXCEPTION_MESSAGE: Final = "exception.message"

# On the spans that `otel-torch watch --endpoint` sends.
FINDING_KIND: Final = "torch.finding.kind"
FINDING_EVENT: Final = "torch.finding.event"  # found or cleared
FINDING_MESSAGE: Final = "torch.finding.message"
FINDING_PHASE: Final = "torch.finding.phase"
FINDING_RANKS: Final = "torch.finding.ranks"

ERROR_TYPE: Final = "error.type"
