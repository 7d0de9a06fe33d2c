"""Which submodules of a model have spans, and under which paths."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import jit, nn

from otel_torch._common import names
from otel_torch._common.attributes import MAX_NAME, clean_text
from otel_torch._common.names import Kind
from otel_torch._common.spans import SpanTemplate
from otel_torch._hooks.wrappers import class_name, unwrap, wrapped_child


class Layer(NamedTuple):
    """The templates of one submodule's spans."""

    forward: SpanTemplate
    backward: SpanTemplate
    recompute: SpanTemplate


def find_layers(root: nn.Module, depth: int) -> dict[nn.Module, Layer]:
    """A wrapper shares the layer of what it wraps, and a shared module has its shallowest path."""
    layers: dict[nn.Module, Layer] = {}
    model = unwrap(root)
    seen = {model}
    queue = deque([(model, "", depth)])
    while queue:
        parent, prefix, levels = queue.popleft()
        if isinstance(parent, jit.ScriptModule):
            continue
        for name, child in parent._modules.items():
            inner: Any = None if child is None else unwrap(child)
            if inner is None or inner in seen:
                continue
            seen.add(inner)
            if _only_holds(inner.__class__):
                queue.appendleft((inner, f"{prefix}{name}.", levels))
                continue
            layer = layers[inner] = _layer(prefix + name, inner.__class__)
            layers.update(dict.fromkeys(_wrappers(child, inner), layer))
            if levels > 1:
                queue.append((inner, f"{prefix}{name}.", levels - 1))
    return layers


def _wrappers(module: Any, inner: nn.Module) -> Iterator[nn.Module]:
    while module is not inner:
        yield module
        module = module._modules[wrapped_child(module.__class__)]


@functools.lru_cache(maxsize=1024)
def _only_holds(kind: type) -> bool:
    """A `ModuleList` or the like is never called, so it is no level."""
    return not any("forward" in vars(base) for base in kind.__mro__ if base is not nn.Module)


@functools.lru_cache(maxsize=16_384)
def _layer(path: str, kind: type) -> Layer:
    path = clean_text(path, MAX_NAME)
    shared = {names.MODULE_PATH: path, names.MODULE_CLASS: class_name(kind)}
    labels = {"forward": path, "backward": path, "recompute": f"{path} (recompute)"}
    return Layer(
        *(SpanTemplate(labels[way], Kind.MODULE, {**shared, names.MODULE_PASS: way}) for way in Layer._fields)
    )
