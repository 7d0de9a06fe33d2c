"""TRL's trainers: names the parts of a step that are no module's call, such as the rollout and the reward.

The methods are wrapped in the classes that define them, so that a user's subclass or mixin works as before.
Some of those are the Transformers `Trainer`'s, where the wrappers pass over every other trainer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from otel_torch._common.compiling import never_compile, transparent
from otel_torch._common.names import Kind, Phase
from otel_torch._common.spans import SpanTemplate
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.batches import note_batch
from otel_torch._hooks.calls import BeginPhase, Function, as_phase, guarded, spanning
from otel_torch._hooks.checkpoint import checkpoint_pause
from otel_torch._hooks.data import begin_fetch
from otel_torch._hooks.module_calls import named_modules
from otel_torch._hooks.patches import Patches, class_that_defines
from otel_torch._recording import events
from otel_torch._recording.context import current_span
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop, this_thread
from otel_torch._recording.phases import begin_phase, end_phase, found_no_batch, tracer_for, unwind
from otel_torch._recording.spans import Block

_ROLLOUT, _REWARD, _REFERENCE, _LOSS, _PREPARE, _CLIP, _LOG = (
    SpanTemplate(name, Kind.PHASE)
    for name in (
        Phase.ROLLOUT,
        Phase.REWARD,
        Phase.REFERENCE,
        Phase.LOSS,
        Phase.PREPARE,
        Phase.CLIP,
        Phase.LOG,
    )
)
_TRAINERS = ("SFTTrainer", "DPOTrainer", "GRPOTrainer", "RLOOTrainer", "KTOTrainer", "RewardTrainer")
_WITH_ROLLOUTS = ("GRPOTrainer", "RLOOTrainer")

_MakeWrapper = Callable[[Function], Function]


def install(patches: Patches, settings: HookSettings) -> None:
    hooks = _TrainerHooks(patches, settings)
    for name in _TRAINERS:
        module = f"trl.trainer.{name.removesuffix('Trainer').lower()}_trainer"
        patches.when_imported(module, functools.partial(hooks.follow, name))
    patches.on_undo(named_modules.clear)


class _TrainerHooks:
    def __init__(self, patches: Patches, settings: HookSettings) -> None:
        self._patches, self._skip = patches, settings.skip
        self._trainers: tuple[type, ...] = ()
        self._wrapped: set[tuple[type, str]] = set()

    def follow(self, name: str, module: Any) -> None:
        trainer = getattr(module, name)
        self._trainers += (trainer,)
        methods = {
            "compute_loss": self._around(_LOSS),
            "_clip_grad_norm": self._around(_CLIP),
            "log": self._around(_LOG),
        }
        if name in _WITH_ROLLOUTS:
            methods["_prepare_inputs"] = self._around(_PREPARE)
            methods["_generate"] = self._phase(_ROLLOUT)
            methods["_calculate_rewards"] = self._phase(_REWARD)
        if "data" not in self._skip:
            methods["get_batch_samples"] = lambda get: as_phase(
                get, self._patches, _begin_fetches, _note_fetched
            )
        if "checkpoint" not in self._skip:
            methods["_save_checkpoint"] = methods["save_model"] = spanning(self._patches, _saving)
        for method, make_wrapper in methods.items():
            owner = class_that_defines(trainer, method)
            if (owner, method) not in self._wrapped:
                self._wrapped.add((owner, method))
                self._patches.wrap_if_found(owner, method, functools.partial(self._only_trl, make_wrapper))
        # Under PEFT, the reference model is the policy with its adapter turned off.
        if hasattr(module, "use_adapter"):
            self._patches.wrap(module, "use_adapter", self._wrap_adapter)

    def _only_trl(self, make_wrapper: _MakeWrapper, method: Function) -> Function:
        traced = transparent(make_wrapper(method))

        def wrapper(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            return (traced if isinstance(trainer, self._trainers) else method)(trainer, *args, **kwargs)

        return wrapper

    def _phase(self, template: SpanTemplate) -> _MakeWrapper:
        """The modules that run inside it have no phases of their own."""
        begin: BeginPhase = functools.partial(_begin, template)
        return lambda method: as_phase(method, self._patches, begin)

    def _around(self, template: SpanTemplate) -> _MakeWrapper:
        """The phases inside it are its children, and still tell where steps are."""
        return spanning(self._patches, lambda args, _: _enclosing(template, args[0]))

    def _wrap_adapter(self, use_adapter: Callable[..., AbstractContextManager[Any]]) -> Function:
        @contextmanager
        @transparent
        def wrapper(model: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
            loop = this_thread.loop
            depth = len(loop.phases)
            try:
                span = guarded(_begin, _REFERENCE, loop, (), {}) if self._patches.active else None
                with use_adapter(model, *args, **kwargs) as value:
                    yield value
                if span is not None:
                    end_phase(loop)
            except BaseException as error:
                unwind(loop, depth, error)
                raise

        return lambda *args, **kwargs: wrapper(*args, **kwargs)


@never_compile
def _begin(template: SpanTemplate, loop: Loop, args: tuple[Any, ...], kwargs: object) -> LiveSpan | None:
    if loop.nested or (tracer := tracer_for(loop)) is None:
        return None
    is_evaluating = bool(args) and not args[0].model.training
    return begin_phase(tracer, loop, template, events.INFERENCE if is_evaluating else events.CALL)


def _enclosing(template: SpanTemplate, trainer: Any) -> Block | None:
    if (reference := getattr(trainer, "ref_model", None)) is not None:
        named_modules[reference] = _REFERENCE
    loop, current = this_thread.loop, current_span()
    is_called_by_subclass = isinstance(current, LiveSpan) and current.template is template
    # Only its model's call shows that an evaluation goes on, and the last log comes after the last step.
    is_in_step = trainer.control.should_log if template is _LOG else trainer.model.training
    if loop.nested or is_called_by_subclass or not is_in_step or (tracer := tracer_for(loop)) is None:
        return None
    return Block(tracer, template)


@never_compile
def _begin_fetches(loop: Loop, args: tuple[Any, ...], kwargs: object) -> LiveSpan | None:
    """The trainer gets all of a step's batches at once, from a loader that reads one ahead."""
    if (span := begin_fetch(loop, args, kwargs)) is not None:
        span.loader_batch_size = getattr(args[0], "_train_batch_size", None)
    return span


@never_compile
def _note_fetched(span: LiveSpan, result: Any) -> None:
    batches = result[0] if isinstance(result, tuple) and isinstance(result[0], list) else [result]
    for batch in batches:
        note_batch(span, batch)
    if not batches:
        found_no_batch(this_thread.loop, span)


def _saving(args: object, kwargs: object) -> Block | None:
    return checkpoint_pause("save_checkpoint", None)
