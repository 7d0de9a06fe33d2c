"""Transformers' `generate`: one span for each call, with its prefill and its decode. No text is recorded.

Every decoding method asks its stopping criteria after each token, so the first such call ends the prefill.
"""

from __future__ import annotations

import functools
import threading
from time import monotonic_ns
from typing import Any

import torch

from otel_torch._clocks.scalars import read_later
from otel_torch._common import compiling, names
from otel_torch._common.attributes import MAX_NAME, clean_text
from otel_torch._common.caching import cached
from otel_torch._common.compiling import never_compile, transparent
from otel_torch._common.names import Generation, Kind
from otel_torch._common.spans import Attributes, SpanTemplate, Value
from otel_torch._common.step_values import Reading
from otel_torch._config.settings import HookSettings
from otel_torch._hooks.calls import Function, as_phase, guarded
from otel_torch._hooks.eager import is_plain_call
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.wrappers import class_name
from otel_torch._recording import events
from otel_torch._recording.live_span import LiveSpan
from otel_torch._recording.loop import Loop
from otel_torch._recording.phases import begin_phase, end_phase, tracer_for
from otel_torch._recording.tracer import Tracer, process

_PREFILL = SpanTemplate(Generation.PREFILL, Kind.GENERATION)
_DECODE = SpanTemplate(Generation.DECODE, Kind.GENERATION)


def install(patches: Patches, settings: HookSettings) -> None:
    def wrap_generate(generate: Function) -> Function:
        @transparent
        def with_prefill(*args: Any, **kwargs: Any) -> Any:
            if compiling.is_dynamo_compiling() or (request := _running.request) is None:
                return generate(*args, **kwargs)
            request.depth += 1
            try:
                result = generate(*args, **kwargs)
                if request.depth == 1:
                    guarded(request.end, result)
                return result
            finally:
                request.depth -= 1
                if not request.depth:
                    _running.request = None

        return as_phase(with_prefill, patches, _begin)

    def wrap_criteria(should_stop: Function) -> Function:
        def wrapper(criteria: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
            result = should_stop(criteria, input_ids, *args, **kwargs)
            request = None if compiling.is_dynamo_compiling() else _running.request
            if request is not None:
                process.busy_since = monotonic_ns()  # a long decode is no stall
                if request.depth == 1 and not request.prefill.end_ns:
                    guarded(request.note_first_token, criteria, input_ids)
            return result

        return wrapper

    package = "transformers.generation"
    patches.when_imported(
        f"{package}.utils", lambda module: patches.wrap(module.GenerationMixin, "generate", wrap_generate)
    )
    patches.when_imported(
        f"{package}.stopping_criteria",
        lambda module: patches.wrap(module.StoppingCriteriaList, "__call__", wrap_criteria),
    )


class _Request:
    """One outermost call of `generate`. Counts on a device are read later, so that nothing waits for it."""

    def __init__(self, tracer: Tracer, loop: Loop, span: LiveSpan) -> None:
        self._tracer, self._loop, self._span = tracer, loop, span
        # More than 1 inside the `generate` of an assistant model.
        self.depth = 0
        self.prefill = begin_phase(tracer, loop, _PREFILL, None)
        self._counts: dict[str, Reading | None] = {}
        # How much of each returned sequence was not generated.
        self._prompt_length: int | None = None
        self._end_tokens: torch.Tensor | None = None

    def note_prompt(self, model: Any, prompt: object, mask: object) -> None:
        """The prompt may also be audio, an image or embeddings."""
        if isinstance(prompt, torch.Tensor) and prompt.dim() == 2 and not prompt.is_floating_point():
            is_masked = isinstance(mask, torch.Tensor) and mask.shape == prompt.shape
            self._count(names.INPUT_TOKENS, mask if is_masked else prompt.numel())
            if not getattr(model.config, "is_encoder_decoder", False):
                self._prompt_length = prompt.shape[1]

    def note_first_token(self, criteria: list[Any], sequences: torch.Tensor) -> None:
        end_phase(self._loop)
        begin_phase(self._tracer, self._loop, _DECODE, None)
        if self._prompt_length is None:
            self._prompt_length = sequences.shape[-1] - 1
        self._end_tokens = next((c.eos_token_id for c in criteria if hasattr(c, "eos_token_id")), None)

    def end(self, result: object) -> None:
        # A decoding method of the user's own may not have shown where its prefill ended.
        self.prefill.discarded = not self.prefill.end_ns
        end_phase(self._loop)
        self._span.late_attributes = functools.partial(_late_attributes, self.prefill, self._counts)
        sequences = getattr(result, "sequences", result)
        if isinstance(sequences, torch.Tensor) and sequences.dim() == 2 and self._prompt_length is not None:
            self._span.annotate(names.SEQUENCES, len(sequences))
            self._count(names.OUTPUT_TOKENS, self._generated(sequences[:, self._prompt_length :]))

    def _generated(self, tokens: torch.Tensor) -> object:
        """A mask or a count of the tokens up to each sequence's end token. The rest is padding."""
        ends = self._end_tokens
        if not isinstance(ends, torch.Tensor) or ends.device != tokens.device:
            return tokens.numel()
        is_end = (tokens[..., None] == ends.reshape(-1)).any(-1).long()
        return is_end.cumsum(-1) == is_end

    def _count(self, name: str, count: object) -> None:
        self._counts[name] = read_later(count.sum() if isinstance(count, torch.Tensor) else count)


class _Running(threading.local):
    request: _Request | None = None


_running = _Running()


@never_compile
def _begin(loop: Loop, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LiveSpan | None:
    if _running.request is not None and _running.request.depth > 0:
        return None
    _running.request = None
    if not is_plain_call() or (tracer := tracer_for(loop)) is None:
        return None
    model = args[0]
    template = _template(type(model), str(getattr(model, "name_or_path", "")))
    span = begin_phase(tracer, loop, template, events.CALL if model.training else events.INFERENCE)
    request = _Request(tracer, loop, span)
    prompt = args[1] if args[1:] else kwargs.get("inputs", kwargs.get("input_ids"))
    request.note_prompt(model, prompt, kwargs.get("attention_mask"))
    _running.request = request
    return span


def _late_attributes(prefill: LiveSpan, counts: dict[str, Reading | None]) -> Attributes:
    numbers = {name: reading() if callable(reading) else reading for name, reading in counts.items()}
    found: dict[str, Value] = {name: int(number) for name, number in numbers.items() if number is not None}
    if not prefill.discarded:
        times = prefill.device_times
        duration = prefill.end_ns - prefill.start_ns if times is None else times.end - times.start
        found[names.TIME_TO_FIRST_TOKEN] = duration / 1e9
    return found


@cached
def _template(kind: type, name: str) -> SpanTemplate:
    attributes = {
        names.OPERATION: "text_completion",
        names.REQUEST_MODEL: clean_text(name, MAX_NAME) or class_name(kind),
        names.MODULE_CLASS: class_name(kind),
    }
    return SpanTemplate(Generation.GENERATE, Kind.GENERATION, attributes)
