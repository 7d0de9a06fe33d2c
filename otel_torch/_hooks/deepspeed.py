"""DeepSpeed: the engine says what an update is, so that our steps are its `global_steps`.

Its optimizers need not be torch's, it skips them after an overflow, and ZeRO does most of an update's work
outside them.
"""

from __future__ import annotations

from typing import Any

from otel_torch._common import names
from otel_torch._common.compiling import never_compile, transparent
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.calls import Function, as_phase, guarded, spanning
from otel_torch._hooks.checkpoint import checkpoint_pause
from otel_torch._hooks.eager import is_plain_call
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.setup import setup_part
from otel_torch._hooks.updates import update_template
from otel_torch._recording import events
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop, this_thread
from otel_torch._recording.phases import announce, begin_update, tracer_for
from otel_torch._recording.spans import Block
from otel_torch._recording.steps import number_step


def install(patches: Patches, settings: HookSettings) -> None:
    def in_engine(module: Any) -> None:
        engine = module.DeepSpeedEngine
        if "optimizer" not in settings.skip:
            patches.wrap_if_found(engine, "_take_model_step", wrap_update)
        patches.wrap_if_found(engine, "load_checkpoint", wrap_loading)
        if "setup" not in settings.skip:
            patches.wrap(engine, "__init__", spanning(patches, _initialising))
        if "checkpoint" not in settings.skip:
            trace_checkpoint(engine, "save_checkpoint", "save_dir")
            trace_checkpoint(engine, "save_16bit_model", "save_dir")
            trace_checkpoint(engine, "load_checkpoint", "load_dir")

    def in_pipeline(module: Any) -> None:
        for name in ("train_batch", "eval_batch"):
            patches.wrap_if_found(module.PipelineEngine, name, spanning(patches, _announce))

    def wrap_update(update: Function) -> Function:
        @transparent
        def update_and_note(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = update(engine, *args, **kwargs)
            guarded(_note_overflow, engine)
            return result

        return as_phase(update_and_note, patches, _begin_update)

    def wrap_loading(load: Function) -> Function:
        def wrapper(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = load(engine, *args, **kwargs)
            if patches.active:
                guarded(_count_from, engine)
            return result

        return wrapper

    def trace_checkpoint(engine: type, name: str, folder: str) -> None:
        def pause(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block | None:
            return checkpoint_pause(f"deepspeed.{name}", args[1] if args[1:] else kwargs.get(folder))

        patches.wrap_if_found(engine, name, spanning(patches, pause))

    patches.when_imported("deepspeed.runtime.engine", in_engine)
    patches.when_imported("deepspeed.runtime.pipe.engine", in_pipeline)


def _initialising(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block | None:
    return setup_part("DeepSpeedEngine", kwargs.get("model"))


@never_compile
def _begin_update(loop: Loop, args: tuple[Any, ...], kwargs: object) -> LiveSpan | None:
    engine, tracer = args[0], tracer_for(loop)
    if tracer is None or not is_plain_call():
        return None
    tracer.layout.data_parallel = getattr(engine, "dp_world_size", None) or 1
    if getattr(engine, "pipeline_parallelism", False):
        tracer.layout.stage, tracer.layout.stages = engine.stage_id, engine.num_stages
    optimizer = getattr(engine, "basic_optimizer", None)
    template = update_template(type(engine.optimizer if optimizer is None else optimizer), False)
    loop.update = begin_update(tracer, loop, template, events.UPDATE, (id(engine), None))
    return loop.update


def _note_overflow(engine: Any) -> None:
    if (span := this_thread.loop.update) is not None and getattr(engine, "_step_applied", True) is False:
        span.annotate(names.OPTIMIZER_SKIPPED, True)


def _count_from(engine: Any) -> None:
    """An optimizer's own count leaves out the updates that were skipped."""
    if engine.global_steps:
        number_step(engine.global_steps, by_hand=False)


def _announce(args: object, kwargs: object) -> None:
    """A later stage begins its batch by receiving. That would otherwise end the step before."""
    if (tracer := tracer_for(loop := this_thread.loop)) is not None:
        announce(tracer, loop, events.FETCH)
